"""Three hosts as network namespaces, joined only to each other. It needs root, `ip` and `openssl`."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import dask_sbc as sbc
from benchmarks.metering import DASK, SBC, service
from tests.support import object_store, stores

_ADDRESSES = {"head": "10.0.0.1", "left": "10.0.0.2", "right": "10.0.0.3"}
_HEAD = _ADDRESSES["head"]
_SCHEDULER = f"tls://{_HEAD}:8786"
_CERTIFICATES = Path(__file__).parents[1] / "deploy/make-certificates"
_UPLOAD = "import s3fs, sys; s3 = s3fs.S3FileSystem(); s3.mkdir('bucket'); s3.put(sys.argv[1], 'bucket', True)"
_DOWNLOAD = "import s3fs, sys; s3fs.S3FileSystem().get('bucket/results', sys.argv[1], True)"
_TASKS = """
import sys, distributed
with distributed.Client(sys.argv[1]) as client:
    client.wait_for_workers(2, 300)
    print("tasks", *client.run(lambda dask_worker: dask_worker.state.executed_count).values())
"""
# Dask's own client would give up before it asks, so it could not show that the scheduler refuses.
_GREETING = """
import socket, ssl, sys
host, folder, *signed = sys.argv[1:]
context = ssl.create_default_context(cafile=f"{folder}/ca.pem")
context.check_hostname = False
if signed:
    context.load_cert_chain(f"{folder}/cert.pem", f"{folder}/key.pem")
try:
    print("greeted" if context.wrap_socket(socket.create_connection((host, 8786), 60)).recv(1) else "closed")
except (ssl.SSLError, ConnectionResetError) as error:
    print("refused:", error)
"""


def _space(host: str) -> str:
    return f"sbc-{os.getpid()}-{host}"


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def _network() -> Iterator[None]:
    head = _space("head")
    with ExitStack() as stack:
        for host, address in _ADDRESSES.items():
            _ip(f"netns add {_space(host)}")
            stack.callback(_ip, f"netns delete {_space(host)}")
            if host == "head":
                _ip(f"-n {head} link add name net type bridge")
            else:
                _ip(f"-n {head} link add name {host} type veth peer name net netns {_space(host)}")
                _ip(f"-n {head} link set dev {host} master net up")
            for command in f"address add {address}/24 dev net", "link set dev net up", "link set dev lo up":
                _ip(f"-n {_space(host)} {command}")
        yield


class _Hosts:
    def __init__(self, scratch: Path, stack: ExitStack) -> None:
        self._scratch, self._stack, self.files = scratch, stack, scratch / "files"
        self.files.mkdir()
        subprocess.run([_CERTIFICATES, scratch / "tls"], check=True, stdout=subprocess.DEVNULL)

    def start(self, host: str, role: str, *command: object) -> tuple[psutil.Popen, Path]:
        """A worker's host sees an empty folder of its own in place of `files`."""
        tls, prefix = self._scratch / "tls", "DASK_DISTRIBUTED__COMM__"
        environment = object_store.environment(f"http://{_HEAD}:9000") | stores.SMALL_TASKS
        environment |= {"TMPDIR": str(self.files), f"{prefix}TLS__CA_FILE": str(tls / "client/ca.pem")}
        if (tls / role).exists():
            environment |= {
                f"{prefix}TLS__{role.upper()}__{n.upper()}": f"{tls}/{role}/{n}.pem" for n in ("cert", "key")
            }
            environment[f"{prefix}REQUIRE_ENCRYPTION"] = "True"
        apart = ("sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.files) if host != "head" else ()
        log = self._scratch / f"{host}-{role}-{time.monotonic_ns()}.log"
        entered = service(["ip", "netns", "exec", _space(host), *apart, *command], log, environment)
        return self._stack.enter_context(entered), log

    def run(self, role: str, *command: object, status: int = 0) -> str:
        """The last line that a command on the head prints."""
        process, log = self.start("head", role, *command)
        if process.wait(900) != status:
            raise RuntimeError(log.read_text())
        return "".join(log.read_text().splitlines()[-1:])


def on_three_hosts(scratch: Path) -> Iterator[str]:
    with _network(), ExitStack() as stack:
        hosts = _Hosts(scratch, stack)
        material, quiet = stores.make_material(hosts.files / "material"), ("--dashboard-address", "127.0.0.1:0")
        hosts.start(
            "head", "s3", sys.executable, "-m", "tests.support.object_store", _HEAD, 9000, scratch / "no-faults"
        )
        hosts.start("head", "scheduler", *DASK, "scheduler", "--host", _HEAD, "--protocol", "tls", *quiet)
        local = hosts.files / "local"
        hosts.run("alone", *SBC, "score", material / "new", "--reference", material / "normal", "-o", local)
        for host in "left", "right":
            options = "--host", _ADDRESSES[host], "--protocol", "tls", "--nthreads", 1, "--memory-limit", "1GB"
            hosts.start(host, "worker", *DASK, "worker", _SCHEDULER, *options, *quiet)
        hosts.run("client", sys.executable, "-c", _UPLOAD, f"{material}/")
        hosts.run("client", sys.executable, "-c", _TASKS, _SCHEDULER)

        def score(sources: object, output: str) -> list[object]:
            return [*SBC, "score", sources, "--reference", "s3://bucket/ref", "-o", output, "--scheduler", _SCHEDULER]

        hosts.run("client", *SBC, "fit", "s3://bucket/normal", "-o", "s3://bucket/ref", "--scheduler", _SCHEDULER)
        hosts.run("client", *score("s3://bucket/new", "s3://bucket/results"))
        hosts.run("client", sys.executable, "-c", _DOWNLOAD, scratch / "results")
        same = stores.findings(sbc.open_results(scratch / "results")) == stores.findings(sbc.open_results(local))
        tasks = hosts.run("client", sys.executable, "-c", _TASKS, _SCHEDULER)
        yield f"identical to a local run: {same}; each worker's {tasks}"
        yield "a file of the head's: " + hosts.run("client", *score(material / "new", "s3://bucket/other"), status=2)
        greet = sys.executable, "-c", _GREETING, _HEAD, scratch / "tls/client"
        yield "with a certificate: " + hosts.run("stranger", *greet, "signed")
        yield "with none: " + hosts.run("stranger", *greet)
