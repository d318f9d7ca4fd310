"""A Kubernetes API server and its etcd, on loopback. There is no node, so pods are admitted but never run."""

import ssl
from contextlib import ExitStack, contextmanager, suppress

import httpx2

from tests.needs import program
from tests.servers.certificates import write_certificate
from tests.servers.process import ServerProcess, free_port, is_listening

TOKEN = "tests"


@contextmanager
def api_server(folder):
    """Gives an HTTP client with every right."""
    etcd_program, server_program = program("etcd"), program("kube-apiserver")
    etcd_port, port = free_port(), free_port()
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
    certificate, keystore = write_certificate(folder)
    (folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd_flags = [
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        "--unsafe-no-fsync",
    ]
    server_flags = [
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # The others refuse a loopback address.
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={keystore}",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={keystore}",
        f"--service-account-signing-key-file={keystore}",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",  # No controller runs to make the default account.
    ]
    client = httpx2.Client(
        base_url=f"https://127.0.0.1:{port}",
        verify=ssl.create_default_context(cafile=certificate),
        headers={"Authorization": f"Bearer {TOKEN}"},
        timeout=60,
        trust_env=False,
    )

    def is_ready():
        with suppress(httpx2.TransportError):
            return client.get("/readyz").is_success

    with client, ExitStack() as running:
        etcd = ServerProcess([etcd_program, *etcd_flags], folder / "etcd.log")
        running.callback(etcd.stop)
        etcd.wait_until(lambda: is_listening(etcd_port), "etcd")
        server = ServerProcess([server_program, *server_flags], folder / "server.log")
        running.callback(server.stop)
        server.wait_until(is_ready, "the API server")
        yield client
