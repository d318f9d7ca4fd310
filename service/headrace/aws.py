"""Finds AWS credentials and the region, for MSK and Glue. The `aws` extra is imported only on use."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from http import HTTPStatus
from importlib.util import find_spec
from typing import Any, NamedTuple

from headrace.config import AwsConfig
from headrace.errors import AccessDenied, ConfigError, HeadraceError, Outage, ServiceName
from headrace.text import printable

# The loop that polls Kafka waits for each request, and does its own retrying.
_TIMEOUT_SECONDS = 5
# MSK ends a connection whose principal changes, and a role's session name is part of the principal.
_ROLE_SESSION_NAME = "headrace"
_MSK_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com\b")
_MOST_MESSAGE_CHARS = 400

_REFUSED = re.compile(r"Token|Signature|Unrecognized|InvalidGrant|Unauthorized|IDPRejected")
_NO_CREDENTIALS = (
    "there are no AWS credentials. Set aws.access_key_id and aws.secret_access_key, or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or give the machine or the pod a role"
)

_renewing: dict[tuple[int, AwsConfig], Any] = {}
"""Credentials that renew themselves. They hold a lock, so a forked process must not use its parent's."""


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


def require_extra(module: str, feature: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"{feature} needs {module}: install Headrace's `aws` extra")


def region_of_brokers(servers: str) -> str | None:
    """MSK's host names hold their cluster's region."""
    return match[1] if (match := _MSK_HOST.search(servers.lower())) else None


def find_region(config: AwsConfig, fallback: str | None = None) -> str:
    # botocore itself knows only AWS_DEFAULT_REGION.
    region = (
        config.region or os.environ.get("AWS_REGION") or _session().get_config_variable("region") or fallback
    )
    if not region:
        raise ConfigError("aws.region: set this key or AWS_REGION, since the AWS region is not known")
    return region


def current_keys(config: AwsConfig, region: str) -> Keys:
    """Keys that last ten minutes or more. Fixed ones are looked for each time, in case they were replaced."""
    from botocore.credentials import RefreshableCredentials

    credentials = _renewing.get(owner := (os.getpid(), config)) or _find_credentials(config, region)
    if isinstance(credentials, RefreshableCredentials):
        credentials = _renewing.setdefault(owner, credentials)
    frozen = credentials.get_frozen_credentials()
    return Keys(frozen.access_key, frozen.secret_key, frozen.token)


def open_client(service: str, region: str, keys: Keys, endpoint: str | None = None) -> Any:
    return _session().create_client(
        service,
        region_name=region,
        endpoint_url=endpoint,
        aws_access_key_id=keys.access_key,
        aws_secret_access_key=keys.secret_key,
        aws_session_token=keys.token,
    )


@contextmanager
def translating_errors(service: ServiceName) -> Iterator[None]:
    """Whatever goes wrong with AWS is a ConfigError or an Outage of the service that needed it."""
    from botocore import exceptions

    try:
        yield
    except Outage as error:  # A role serves both services.
        raise type(error)(service, error.cause) from None
    except HeadraceError:
        raise
    except exceptions.ClientError as error:
        raise _refusal(service, error) from None
    except exceptions.NoCredentialsError:
        raise AccessDenied(service, _NO_CREDENTIALS) from None
    except (exceptions.PartialCredentialsError, exceptions.TokenRetrievalError) as error:
        raise AccessDenied(service, printable(str(error))) from None
    except (exceptions.ProfileNotFound, exceptions.ConfigParseError, exceptions.InvalidRegionError) as error:
        raise ConfigError(f"aws: {printable(str(error))}") from None
    except (exceptions.ConnectionError, exceptions.ReadTimeoutError) as error:
        raise Outage(service, f"AWS: {printable(str(error))}") from None
    except Exception as error:  # The text of others can quote a header or a credential helper's output.
        raise Outage(service, f"AWS: the request or its credentials failed: {type(error).__name__}") from None


def _refusal(service: ServiceName, error: Any) -> Outage:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = printable(str(error.response.get("Error", {}).get("Code") or status)[:_MOST_MESSAGE_CHARS])
    answer = f"AWS answered {error.operation_name} with {f'HTTP {status}' if code == str(status) else code}"
    # No other message is shown, since that for a wrong signature quotes the session token.
    if code == "AccessDenied":
        message = str(error.response["Error"].get("Message"))[:_MOST_MESSAGE_CHARS]
        return AccessDenied(service, f"{answer}: {printable(message)}")
    if _REFUSED.search(code) or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return AccessDenied(service, f"{answer}; check the AWS credentials, and this machine's clock")
    return Outage(service, answer)


@cache
def _api_loader() -> Any:
    """Sessions share it, because reading the description of Glue's API takes a quarter of a second."""
    from botocore.loaders import create_loader

    return create_loader()


def _session() -> Any:
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    session.register_component("data_loader", _api_loader())
    session.set_default_client_config(
        botocore.config.Config(
            connect_timeout=_TIMEOUT_SECONDS, read_timeout=_TIMEOUT_SECONDS, retries={"total_max_attempts": 1}
        )
    )
    return session


def _find_credentials(config: AwsConfig, region: str) -> Any:
    from botocore.credentials import Credentials, DeferredRefreshableCredentials
    from botocore.exceptions import NoCredentialsError

    if config.role_arn:
        logging.getLogger("botocore.credentials").addFilter(_is_not_our_error)
        return DeferredRefreshableCredentials(partial(_assume_role, config, region), "assume-role")
    if config.access_key_id:
        return Credentials(config.access_key_id, config.secret_access_key, config.session_token)
    if (credentials := _session().get_credentials()) is None:
        raise NoCredentialsError
    return credentials


def _is_not_our_error(record: logging.LogRecord) -> bool:
    """botocore logs a traceback whenever a role cannot be assumed. Headrace reports that in its own words."""
    return not (record.exc_info and isinstance(record.exc_info[1], HeadraceError))


def _assume_role(config: AwsConfig, region: str) -> dict[str, str]:
    with translating_errors("broker"):
        own_keys = current_keys(config.model_copy(update={"role_arn": None}), region)
        sts = open_client("sts", region, own_keys)
        role = sts.assume_role(RoleArn=config.role_arn, RoleSessionName=_ROLE_SESSION_NAME)["Credentials"]
    return {
        "access_key": role["AccessKeyId"],
        "secret_key": role["SecretAccessKey"],
        "token": role["SessionToken"],
        "expiry_time": role["Expiration"].isoformat(),
    }
