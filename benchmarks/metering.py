"""The real commands as processes of their own, with their CPU time and peak memory. It needs Linux."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from distributed import Client

DASK = (sys.executable, "-m", "dask")
SBC = (sys.executable, "-m", "dask_sbc")
ENVIRONMENT = {
    "DASK_SBC__SETTLE": "0s",
    "DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH": "10",  # each connection keeps this many batches of whole tasks
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
}
_LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
_PATIENCE_SECONDS = 3600


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


class Cost(NamedTuple):
    """One command's usage by role. A peak is the highest since that process began."""

    wall_seconds: float
    tasks: int
    usage: dict[str, Usage]


@contextmanager
def service(command: Sequence[object], log: Path, environment: Mapping[str, str] = {}) -> Iterator[psutil.Popen]:
    """A process that is ended, with its children, when the block is."""
    with log.open("ab") as file:
        process = psutil.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={**os.environ, **ENVIRONMENT, **environment},
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                member.kill()
        process.wait()


def usage_of(pid: int) -> Usage:
    times, peak = psutil.Process(pid).cpu_times(), re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return Usage(times.user + times.system, int(peak[1]) * 1024 if peak else 0)


class Metered:
    def __init__(self, client: Client, folder: Path) -> None:
        self.client, self._folder = client, folder
        self._pids = {"scheduler": client.run_on_scheduler(os.getpid), "worker": min(client.run(os.getpid).values())}

    def usage(self) -> dict[str, Usage]:
        return {role: usage_of(pid) for role, pid in self._pids.items()}

    def run(self, *arguments: object) -> Cost:
        """Run a command of dask-sbc. A worker that pauses or dies fails the measurement."""
        before, tasks, began, own = self.usage(), self._tasks(), time.monotonic(), Usage(0, 0)
        log = self._folder / "client.log"
        with service([*SBC, *arguments, "--scheduler", self.client.scheduler.address], log) as process:
            while process.poll() is None:
                own = Usage(*map(max, own, usage_of(process.pid)))
                trouble = re.search(r".*(Pausing|Restarting).*", (self._folder / "worker.log").read_text())
                if trouble or time.monotonic() - began > _PATIENCE_SECONDS:
                    raise RuntimeError(trouble[0] if trouble else "the command hangs")
                time.sleep(0.1)
            if process.returncode:
                raise RuntimeError(log.read_text())
        after = {role: Usage(cpu - before[role].cpu_seconds, peak) for role, (cpu, peak) in self.usage().items()}
        return Cost(time.monotonic() - began, self._tasks() - tasks, {"client": own, **after})

    def _tasks(self) -> int:
        return int(self.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks))


@contextmanager
def metered(scratch: Path, workers: int = 1, threads: int = 1) -> Iterator[Metered]:
    """A fresh scheduler, and workers of 1 GB each."""
    folder = scratch / f"cluster-{time.monotonic_ns()}"
    folder.mkdir()
    contact = folder / "scheduler.json"
    with ExitStack() as stack:
        common = *_LOOPBACK, "--scheduler-file", contact
        stack.enter_context(service([*DASK, "scheduler", "--port", 0, *common], folder / "scheduler.log"))
        sizes = "--nworkers", workers, "--nthreads", threads, "--memory-limit", "1GB", "--local-directory", folder
        stack.enter_context(service([*DASK, "worker", *sizes, *common], folder / "worker.log"))
        client = stack.enter_context(Client(scheduler_file=str(contact), set_as_default=False, timeout=120))
        client.wait_for_workers(workers, 120)
        yield Metered(client, folder)
