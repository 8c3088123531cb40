"""What can be run of deploy/, as separate processes on loopback, and the check of a cluster that is not ours."""

import os
import resource
import shlex
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from string import Template
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
from distributed import Client, Security

from dask_sbc import SbcError
from dask_sbc.cluster.run import running
from dask_sbc.cluster.tasks import result_of, submit
from dask_sbc.engine.executor import Call
from dask_sbc.flows.masks.ingest import ingest_masks
from tests.cluster.test_monitoring import records, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="deploy/ is for Linux")
DEPLOY = Path(__file__).parents[2] / "deploy"


def make_certificates(folder):
    return subprocess.run([DEPLOY / "make-certificates", folder], capture_output=True).returncode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(process):
    connections = []
    for member in process, *process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a script's short commands end meanwhile
            connections += member.net_connections()
    return [one.laddr for one in connections if one.status == psutil.CONN_LISTEN]


@contextmanager
def started(command, **options):
    process = psutil.Popen(command, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in process, *process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def service(name, role, tls, settings):
    """Start a systemd unit's command in the unit's environment, with the paths of this checkout."""
    text = (DEPLOY / f"systemd/dask-sbc-{name}.service").read_text().replace("\\\n", "")
    text = text.replace("%d/tls_", f"{tls}/{role}/").replace("127.0.0.1:8787", "127.0.0.1:0")
    lines = [line.split("=", 1) for line in text.splitlines() if "=" in line]
    environment = dict(value.split("=") for key, value in lines if key == "Environment" and "%C" not in value)
    defaults = (DEPLOY / "systemd/environment").read_text().splitlines()
    environment |= dict(line.split("=") for line in defaults if "=" in line) | settings
    program, *arguments = shlex.split(Template(dict(lines)["ExecStart"]).substitute(environment))
    programs = Path(sys.executable).parent
    program = DEPLOY / "nightly" if program.endswith("nightly") else programs / Path(program).name
    environment["PATH"] = settings.get("PATH", f"{programs}:{os.environ['PATH']}")
    return started([program, *arguments], env=os.environ | environment)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy") / "tls"
    assert make_certificates(folder) == 0
    return folder


@pytest.fixture(scope="module")
def deployed(tls):
    """A client of the scheduler's and the workers' units, and their processes."""
    address = f"tls://127.0.0.1:{free_port()}"
    settings = {"DASK_CONFIG": str(DEPLOY / "dask.yaml"), "DASK_SCHEDULER_ADDRESS": address, "SBC_WORKERS": "1"}
    files = {"tls_ca_file": "ca.pem", "tls_client_cert": "cert.pem", "tls_client_key": "key.pem"}
    security = Security(**{option: str(tls / "client" / name) for option, name in files.items()})
    with ExitStack() as stack:
        processes = [stack.enter_context(service(role, role, tls, settings)) for role in ("scheduler", "worker")]
        client = stack.enter_context(Client(address, security=security, set_as_default=False, timeout=120))
        client.wait_for_workers(1, timeout=120)
        yield client, processes, settings


def test_keys_are_private_and_never_overwritten(tls):
    keys = {path: path.read_bytes() for path in tls.rglob("key.pem")}
    assert len(set(keys.values())) == 3 and all(path.stat().st_mode & 0o077 == 0 for path in keys)
    assert make_certificates(tls) == 2 and all(path.read_bytes() == key for path, key in keys.items())


def test_the_units_do_work_over_tls(deployed, tmp_path):
    client, processes, _ = deployed
    np.save(tmp_path / "a.npy", np.ones((3, 4, 4), bool))
    with client.as_current():
        assert len(ingest_masks(tmp_path / "a.npy", tmp_path / "masks")) == 3
    with urlopen(client.dashboard_link.replace("/status", "/composition")) as response:
        assert b"masks ingest" in response.read()
    assert {address.ip for process in processes for address in listening(process)} == {"127.0.0.1"}


@pytest.mark.parametrize("certificate", ["ours", "none", "of another authority"])
def test_only_our_certificates_are_let_in(deployed, tls, tmp_path, certificate):
    context = ssl.create_default_context(cafile=tls / "client/ca.pem")
    context.check_hostname = False
    if certificate != "none":
        folder = tls if certificate == "ours" else tmp_path
        assert folder is tls or make_certificates(folder) == 0
        context.load_cert_chain(folder / "client/cert.pem", folder / "client/key.pem")
    port, greeting = int(deployed[0].scheduler.address.rpartition(":")[2]), b""
    with (
        suppress(ssl.SSLError, ConnectionError),
        socket.create_connection(("127.0.0.1", port), timeout=60) as plain,
        context.wrap_socket(plain) as connection,
    ):
        greeting = connection.recv(1)
    assert bool(greeting) == (certificate == "ours")


def test_a_worker_that_is_unfit_is_named(deployed, tmp_path):
    client = deployed[0]
    [worker] = client.nthreads()

    def refusal(*sees):
        with client.as_current(), pytest.raises(SbcError) as raised, running("score", sees=sees):
            pass
        assert str(raised.value).startswith(f"worker {worker} ") and "\n" not in str(raised.value)
        return str(raised.value)

    with (tmp_path / "held").open("w") as held:
        os.dup2(held.fileno(), 999)
        only_here = "/proc/self/fd/999"
        assert f"cannot see {only_here}" in refusal(str(tmp_path), str(tmp_path / "not yet made"), only_here)
        os.close(999)
    client.run(exec, "import sys, dask_sbc; dask_sbc.kept, dask_sbc.__version__ = dask_sbc.__version__, '0.0.1'", {})
    assert "has dask_sbc 0.0.1" in refusal()
    with pytest.raises(SbcError, match=r"has dask_sbc 0\.0\.1"):  # as if it had joined after the check
        result_of(submit(client, Call("late", int)))
    client.run(exec, "import dask_sbc; dask_sbc.__version__ = dask_sbc.kept", {})
    hide = (
        "import sys; sys.kept = dict(sys.modules); sys.modules.update({n: None for n in sys.kept if 'dask_sbc' in n})"
    )
    client.run(exec, hide, {})
    assert "lacks dask_sbc" in refusal()
    client.run(exec, "import sys; sys.modules.update(sys.kept)", {})


def test_a_worker_reuses_freed_arrays_without_faulting_them_in_again(deployed):
    def faults():
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            for _ in range(50):
                np.ones(2**20, np.uint8)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert result_of(submit(deployed[0], Call("allocate", faults))) < 2**20 / resource.getpagesize()


def test_the_nightly_unit_joins_the_cluster(deployed, tls, tmp_path):
    """The sources are damaged, so that the run reaches the workers and compiles nothing."""
    for camera in tmp_path / "new/gate", tmp_path / "refs/gate":
        camera.mkdir(parents=True)
        (camera / "a.png").write_text("No image.")
    paths = {"SBC_SOURCES": tmp_path / "new", "SBC_REFERENCE": tmp_path / "refs", "SBC_RESULTS": tmp_path / "out"}
    with service("nightly", "client", tls, deployed[2] | {name: str(path) for name, path in paths.items()}) as process:
        assert process.wait(120) == 2
    assert any("a.png" in (message["error"] or "") for _, message in deployed[0].get_events("sbc"))


def test_the_watch_unit_looks_for_the_reference_of_its_camera(deployed, tls, tmp_path, capfd):
    (tmp_path / "refs").mkdir()
    paths = {"SBC_REFERENCE": str(tmp_path / "refs"), "SBC_RESULTS": str(tmp_path / "out")}
    camera = {"SBC_CAMERAS": f"gate=rtsp://127.0.0.1:{free_port()}/stream"}
    with service("watch", "client", tls, deployed[2] | paths | camera) as process:
        assert process.wait(120) == 2
    assert str(tmp_path / "refs/gate") in capfd.readouterr().err


def nightly_with_stand_in(folder, body, **settings):
    (folder / "dask-sbc").write_text(f'#!/bin/sh\ncd "{folder}"\nprintf "%s|" "$@" >> calls\necho >> calls\n{body}\n')
    (folder / "dask-sbc").chmod(0o755)
    settings |= {"PATH": f"{folder}:{os.environ['PATH']}", "SBC_RESULTS": "my results"}
    return service("nightly", "client", folder, settings)


def test_the_nightly_job_goes_on_after_a_failure_and_reports_it(tmp_path):
    names = {"SBC_NAME_TIME": "%Y%m%d %H", "SBC_TIME_ZONE": "UTC"}
    with nightly_with_stand_in(tmp_path, '[ "$1" != score ]', **names) as process:
        assert process.wait(120) == 1
    score, *others = (tmp_path / "calls").read_text().splitlines()
    assert score.endswith("|my results|--per-folder|--learn|--name-time|%Y%m%d %H|--time-zone|UTC|")
    assert others == ["forget|my results|--older-than|30d|", "report|my results|"]


def test_a_signal_to_the_nightly_job_reaches_its_step_and_ends_it(tmp_path):
    body = "trap 'touch stopped; exit 143' TERM; touch ready; while sleep 0.1; do :; done"
    with nightly_with_stand_in(tmp_path, body) as process:
        until((tmp_path / "ready").exists)
        process.terminate()
        assert process.wait(120) == 143
    assert (tmp_path / "stopped").exists() and len((tmp_path / "calls").read_text().splitlines()) == 1


@contextmanager
def slurm_launcher(tls, folder, interface="lo", **more):
    """There is no Slurm here: `sbatch` keeps the job script, and `scancel` the job's number."""
    for name, body in ("sbatch", 'cp "$1" part && mv part job.sh && echo 1'), ("scancel", 'echo "$1" > cancelled'):
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    np.save(folder / "a.npy", np.ones((3, 4, 4), bool))
    arguments = f"--tls {tls} --interface {interface} --jobs 1 --cores 1 --memory 2GiB -- masks ingest a.npy -o masks"
    options = {"cwd": folder, "env": os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}}
    # A background job inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", sys.executable, DEPLOY / "slurm/launch.py", *arguments.split()]
    with started(command, **options, **more) as launcher:
        yield launcher, options


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_slurm_launcher_cancels_its_jobs(tls, tmp_path, number):
    with slurm_launcher(tls, tmp_path, stderr=subprocess.PIPE, text=True) as (launcher, _):
        next(line for line in launcher.stderr if "waiting for one" in line)
        until((tmp_path / "job.sh").exists)
        launcher.send_signal(number)
        lines = launcher.communicate(timeout=120)[1].splitlines()
    assert launcher.returncode == 128 + number and (tmp_path / "cancelled").read_text() == "1\n"
    assert len([line for line in lines if not line.startswith("Checking workers")]) == 1 and "Interrupted" in lines[-1]
    assert records(tmp_path / "masks")[0]["outcome"] == "interrupted"


def test_an_error_of_the_slurm_launcher_is_one_line(tls, tmp_path):
    with slurm_launcher(tls, tmp_path, "absent0", stderr=subprocess.PIPE, text=True) as (launcher, _):
        (line,) = launcher.communicate(timeout=120)[1].splitlines()
    assert launcher.returncode == 2 and "absent0" in line


def test_the_slurm_job_script_starts_a_worker_that_does_the_work(tls, tmp_path):
    with slurm_launcher(tls, tmp_path) as (launcher, options):
        until((tmp_path / "job.sh").exists)
        assert {address.ip for address in listening(launcher)} == {"127.0.0.1"}
        with started(["bash", "job.sh"], **options):
            assert launcher.wait(120) == 0
    script = (tmp_path / "job.sh").read_text()
    for part in "#SBATCH --mem=2G", "tls://127.0.0.1:", f"{tls}/worker/key.pem":
        assert part in script
    assert "export DASK_SBC__TUNE_ALLOCATOR=True" in script
    assert "--interface lo" in script and "--dashboard-address 127.0.0.1:0" in script
    assert records(tmp_path / "masks")[0]["outcome"] == "done" and (tmp_path / "cancelled").read_text() == "1\n"
