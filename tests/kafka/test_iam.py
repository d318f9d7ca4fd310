import base64
import os
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

from headrace import read_kafka
from headrace.config import AwsConfig, load_config
from headrace.errors import AccessDenied, ConfigError, Outage
from headrace.kafka.clients import check_properties, open_admin, open_batch_reader, open_reader
from headrace.kafka.cluster import Cluster
from headrace.kafka.errors import ClientErrors
from headrace.kafka.iam import TokenSource
from tests.cli.desk import Desk, record
from tests.docs import examples
from tests.servers.http_proxy import Answer
from tests.servers.iam_kafka import IamKafka
from tests.servers.moto import ENVIRONMENT, SECRET_KEY, SETTINGS
from tests.servers.process import wait_until

pytestmark = pytest.mark.usefixtures("aws")

IAM = {"bootstrap.servers": "127.0.0.1:1", "security.protocol": "SASL_SSL", "sasl.mechanism": "AWS_MSK_IAM"}


@pytest.fixture(scope="module")
def msk():
    with IamKafka() as server:
        yield server


def properties(kafka=IAM, **aws):
    return load_config({"kafka": kafka, "aws": aws, "topics": {"t": {"framing": "glue"}}}).kafka


def signed_url(source):
    return base64.urlsafe_b64decode(source(None)[0] + "==").decode()


def test_the_commands_and_a_reader_authenticate_from_yaml(msk, tmp_path):
    desk = Desk(tmp_path, msk)
    desk.use_schema(record("Trip", id="long"))
    secret = {"file": desk.write("secret", SECRET_KEY + "\n").name}
    desk.settings |= {"kafka": msk.iam_properties, "aws": SETTINGS | {"secret_access_key": secret}}
    assert desk.produce(desk.write_lines([{"id": 7}])).code == 0
    config = desk.write("reader.yaml", desk.config.read_text())
    with ThreadPoolExecutor() as pool:  # Each client takes a second to open.
        ingesting = pool.submit(desk.ingest)
        copy = pickle.loads(pickle.dumps(read_kafka(config, desk.topic)))
        assert [batch["id"].tolist() for batch in copy] == [[7]]
        ingesting.result()
    assert list(desk.dataset.rglob("*.tfrecord"))


def test_clients_that_nobody_polls_get_new_tokens(msk, monkeypatch):
    life_seconds = 3
    monkeypatch.setattr(MSKAuthTokenProvider, "DEFAULT_TOKEN_EXPIRY_SECONDS", life_seconds)

    def ask(client):
        """Either raises if the broker does not answer."""
        return (
            client.list_topics(timeout=60) if hasattr(client, "poll") else client.count_partitions("any", 60)
        )

    def outlives_its_token(open_client):
        key = open_client.__name__
        client = open_client(
            properties(msk.iam_properties, **SETTINGS | {"access_key_id": key}), ClientErrors()
        )
        ask(client)
        expiry = msk.accepted(key)[0] + life_seconds
        wait_until(lambda: msk.accepted(key)[-1] >= expiry, "the broker to accept a later token", 60)
        return ask(client) is not None

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(outlives_its_token, [open_admin, open_reader, open_batch_reader]))


def test_a_token_signed_with_the_wrong_secret_is_refused(msk):
    given = properties(msk.iam_properties, **SETTINGS | {"secret_access_key": "wrong-secret"})
    with Cluster(given) as cluster, pytest.raises(AccessDenied) as raised:
        cluster.broker_count()
    assert "wrong-secret" not in str(raised.value)


def test_what_is_missing_is_said_at_once_and_the_environment_supplies_it(monkeypatch):
    check_properties(properties())
    for names, kind in [(["AWS_REGION"], ConfigError), (list(ENVIRONMENT)[1:], AccessDenied)]:
        with pytest.raises(kind, match=" and ".join(names)):
            Cluster(properties())
        for name in names:
            monkeypatch.setenv(name, ENVIRONMENT[name])
    assert ENVIRONMENT["AWS_ACCESS_KEY_ID"] in signed_url(TokenSource(AwsConfig(), "127.0.0.1:1"))
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(ConfigError, match="install Headrace's `aws` extra"):
        Cluster(properties())


@pytest.mark.parametrize(
    ("servers", "region"),
    [
        ("b-1.fleet.a1b2c3.c2.kafka.us-east-2.amazonaws.com:9098,b-2", "us-east-2"),
        ("boot-a1b2c3.c1.kafka-serverless.ap-south-1.amazonaws.com:9098", "ap-south-1"),
        ("b-1.fleet.a1b2c3.c2.kafka.cn-north-1.amazonaws.com.cn:9098", "cn-north-1"),
        ("kafka.example.com:9098", SETTINGS["region"]),
    ],
)
def test_a_token_is_for_the_brokers_region(servers, region):
    """Signing makes no request."""
    assert f"%2F{region}%2Fkafka-cluster%2F" in signed_url(TokenSource(AwsConfig(**SETTINGS), servers))


def role(name):
    return AwsConfig(**SETTINGS, role_arn=f"arn:aws:iam::123456789012:role/{name}")


def test_clients_share_a_role_but_a_forked_process_assumes_it_again(aws, monkeypatch):
    urls = [signed_url(TokenSource(role("shared"), "a")) for _ in range(2)]
    assert all("X-Amz-Security-Token" in url for url in urls) and len(aws.requests) == 1
    monkeypatch.setattr(os, "getpid", lambda: 1)
    TokenSource(role("shared"), "a")
    assert len(aws.requests) == 2


def test_a_role_is_assumed_again_before_it_ends_and_a_failure_is_logged_once(aws, caplog):
    def ending_soon(request):
        body, soon = aws.forward(request).body.decode(), datetime.now(UTC) + timedelta(minutes=5)
        return Answer(200, re.sub("(?<=<Expiration>)[^<]*", soon.isoformat(), body).encode())

    aws.answer = ending_soon
    source = TokenSource(role("brief"), "a")
    first = signed_url(source)
    aws.answer = lambda _: Answer(503, b"<Error/>")
    for _ in range(2):
        with pytest.raises(Outage, match="AssumeRole with HTTP 503"):
            source(None)
    assert caplog.text.count("cannot renew the token for MSK") == len(caplog.records) == 1
    del aws.answer
    assert signed_url(source) != first


def test_a_role_that_may_not_be_assumed_is_named(aws):
    error = "<Error><Code>AccessDenied</Code><Message>not authorized on role/barred</Message></Error>"
    aws.answer = lambda _: Answer(403, f"<ErrorResponse>{error}</ErrorResponse>".encode())
    with pytest.raises(AccessDenied, match="AssumeRole with AccessDenied: not authorized on role/barred"):
        TokenSource(role("barred"), "a")


@pytest.mark.parametrize(
    ("kafka", "aws", "message"),
    [
        ({"security.protocol": "SSL"}, {}, "AWS_MSK_IAM needs `security.protocol: SASL_SSL`"),
        ({"sasl.mechanism": "AWS_MSK"}, {}, "did you mean 'AWS_MSK_IAM'"),
        ({"sasl.mechanism": "GSSAPI"}, {}, "Kerberos needs a librdkafka built with it"),
        ({"aws.region": "eu-west-1"}, {}, "AWS's settings go under `aws`"),
        ({}, {"region": "EU West"}, "aws.region: expected a region such as"),
        ({}, {"role_arn": "headrace"}, "aws.role_arn: expected an ARN"),
        ({}, {"glue_endpoint": "glue.local"}, "aws.glue_endpoint: expected a URL"),
        ({}, {"secret_access_key": SECRET_KEY}, "go together"),
    ],
)
def test_mistakes_in_the_config(kafka, aws, message):
    with pytest.raises(ConfigError, match=message) as raised:
        check_properties(properties(IAM | kafka, **aws))
    assert SECRET_KEY not in str(raised.value)


def test_the_manuals_configs_load_and_show_no_secret(monkeypatch):
    monkeypatch.setenv("HEADRACE_AWS__ACCESS_KEY_ID", "id")
    monkeypatch.setenv("HEADRACE_AWS__SECRET_ACCESS_KEY", SECRET_KEY)
    for example in examples("docs/aws.md", "yaml"):
        config = load_config(yaml.safe_load(example))
        check_properties(config.kafka)
        assert config.aws.secret_access_key == SECRET_KEY and SECRET_KEY not in repr(config)
