import shutil
import subprocess
from functools import cache

import pytest
import yaml
from typer.main import get_command

from headrace.cli import app
from headrace.config import load_config
from headrace.kafka.clients import check_properties
from headrace.shards.stores.location import open_store
from tests.deploy.kubernetes import api_server
from tests.docs import examples
from tests.needs import ROOT, program

MANIFESTS = ROOT / "deploy/kubernetes"
OVERLAYS = ["s3", "shared-volume"]
COLLECTIONS = {
    "ConfigMap": "/api/v1/namespaces/strict/configmaps",
    "CronJob": "/apis/batch/v1/namespaces/strict/cronjobs",
    "Deployment": "/apis/apps/v1/namespaces/strict/deployments",
    "PersistentVolumeClaim": "/api/v1/namespaces/strict/persistentvolumeclaims",
    "Pod": "/api/v1/namespaces/strict/pods",
    "PodDisruptionBudget": "/apis/policy/v1/namespaces/strict/poddisruptionbudgets",
}


@cache
def build(folder):
    """The objects by kind."""
    text = subprocess.run([program("kustomize"), "build", folder], check=True, capture_output=True).stdout
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def overlay(name):
    return build(MANIFESTS / "overlays" / name)


def pod_of(objects):
    template = objects["Deployment"]["spec"]["template"]
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | {"name": "one"}}


@pytest.fixture(scope="module")
def submit(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        api.post(
            "/api/v1/namespaces", json={"metadata": {"name": "strict", "labels": labels}}
        ).raise_for_status()
        checks = {"dryRun": "All", "fieldValidation": "Strict"}
        yield lambda item: api.post(COLLECTIONS[item["kind"]], params=checks, json=item)


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_api_server_admits_everything_under_the_restricted_level(submit, name):
    objects = overlay(name)
    assert {"ConfigMap", "Deployment", "PodDisruptionBudget"} <= set(objects)
    for item in [*objects.values(), pod_of(objects)]:
        answer = submit(item)
        assert (answer.status_code, answer.headers.get("Warning")) == (201, None), answer.text


def test_the_api_server_does_enforce_that_level(submit):
    pod = pod_of(overlay("s3"))
    answer = submit(pod | {"spec": pod["spec"] | {"securityContext": {}}})
    assert answer.status_code == 403
    assert "restricted" in answer.text


def test_the_drift_job_is_admitted_and_finds_its_baseline(submit, tmp_path):
    shutil.copytree(MANIFESTS, tmp_path / "kubernetes")
    (mine := tmp_path / "kubernetes/production").mkdir()
    (mine / "kustomization.yaml").write_text(
        "{resources: [../overlays/s3], components: [../components/drift]}"
    )
    job = build(mine)["CronJob"]
    pod = pod_of({"Deployment": job["spec"]["jobTemplate"]})
    for item in (job, pod):
        answer = submit(item)
        assert (answer.status_code, answer.headers.get("Warning")) == (201, None), answer.text

    (container,), service = pod["spec"]["containers"], pod_of(overlay("s3"))
    assert container["image"] == service["spec"]["containers"][0]["image"]
    assert not service["metadata"]["labels"].items() <= pod["metadata"]["labels"].items()
    name, *arguments = container["args"]
    given = get_command(app).commands[name].make_context(name, arguments).params
    folder, _, file = str(given["baseline"]).rpartition("/")
    (volume,) = (each["name"] for each in container["volumeMounts"] if each["mountPath"] == folder)
    (config_map,) = (each["configMap"]["name"] for each in pod["spec"]["volumes"] if each["name"] == volume)
    assert f"kubectl create configmap {config_map} --from-file={file}\n" in examples("docs/drift.md", "sh")


def config_in_pod(objects, root, monkeypatch):
    """Lay out the pod's files under `root`, with the secret that the manual makes, and load its config."""
    spec = pod_of(objects)["spec"]
    (container,) = spec["containers"]
    mounts = {mount["name"]: root / mount["mountPath"][1:] for mount in container["volumeMounts"]}
    assert set(mounts) == {volume["name"] for volume in spec["volumes"]}
    (create_secret,) = [each for each in examples("docs/deployment.md", "sh") if "create secret" in each]
    secret_keys = [word.split("=")[1] for word in create_secret.split() if word.startswith("--from-")]
    files = {"config": objects["ConfigMap"]["data"], "secrets": {key: f"my-{key}\n" for key in secret_keys}}
    for volume, contents in files.items():
        mounts[volume].mkdir(parents=True)
        for name, text in contents.items():
            (mounts[volume] / name).write_text(text.replace("file: /", f"file: {root}/"))
    for variable in container["env"]:
        value = variable["value"]
        monkeypatch.setenv(variable["name"], f"{root}{value}" if value.startswith("/") else value)
    return load_config(root / container["args"][1][1:]), mounts


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_config_loads_and_agrees_with_the_pod(name, tmp_path, monkeypatch):
    spec = pod_of(overlay(name))["spec"]
    config, mounts = config_in_pod(overlay(name), tmp_path, monkeypatch)
    check_properties(config.kafka)
    assert config.kafka["sasl.password"] == "my-kafka-password"
    assert (config.http.host, config.http.port) == (
        "0.0.0.0",
        spec["containers"][0]["ports"][0]["containerPort"],
    )
    assert spec["terminationGracePeriodSeconds"] >= config.shutdown_timeout_seconds + 10
    assert config.output.spool_dir == mounts["spool"]
    if name == "s3":
        assert config.output.options["secret_access_key"] == "my-s3-secret-access-key"
        open_store(config.output.path, config.output.options)  # It checks the options, and sends nothing.
    else:
        assert config.output.path == str(mounts["datasets"])


def test_editing_the_config_rolls_the_pods(tmp_path):
    shutil.copytree(MANIFESTS, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "base/headrace.yaml").open("a") as config:
        config.write("  another-topic:\n")
    assert pod_of(build(tmp_path / "overlays/s3")) != pod_of(overlay("s3"))


def test_the_manuals_kustomization_adds_keda_and_a_pod_monitor(tmp_path, monkeypatch):
    shutil.copytree(MANIFESTS, tmp_path / "kubernetes")
    mine = tmp_path / "kubernetes/production"
    mine.mkdir()
    (mine / "kustomization.yaml").write_text(examples("docs/deployment.md", "yaml")[0])
    shutil.copy(MANIFESTS / "base/headrace.yaml", mine)
    objects = build(mine)
    config, _ = config_in_pod(objects, tmp_path, monkeypatch)
    pod, scaler = pod_of(objects), objects["ScaledObject"]["spec"]
    (container,), (trigger,) = pod["spec"]["containers"], scaler["triggers"]

    assert container["image"] != pod_of(overlay("s3"))["spec"]["containers"][0]["image"]
    assert scaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    assert trigger["metadata"]["consumerGroup"] == config.kafka["group.id"]
    assert trigger["metadata"]["bootstrapServers"] == config.kafka["bootstrap.servers"]
    assert trigger["authenticationRef"]["name"] == objects["TriggerAuthentication"]["metadata"]["name"]
    watcher = objects["PodMonitor"]["spec"]
    assert watcher["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert watcher["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]
    assert pod["metadata"]["labels"][watcher["jobLabel"]] == "headrace"
