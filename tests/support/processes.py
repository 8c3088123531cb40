"""`dask scheduler`, `dask worker` and `dask-sbc` as processes on loopback that can be killed.

They are forked from one server that has done the imports, so each starts in a fraction of a second.
"""

import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import dask.config
from distributed import Client

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloaded"])
_LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"
_PATIENCE = 600  # only so that a hang ends; a first run compiles the kernels
_QUICK = {"DASK_SBC__SETTLE": "0s", "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s", "OPENBLAS_NUM_THREADS": "1"}


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _enter(log, environment, prepare, function, arguments):
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1), os.dup2(file, 2)
    assert "tests.support.preloaded" in sys.modules, "the server ignores an ImportError in it"
    os.environ.update(environment)
    dask.config.refresh()
    if prepare:
        prepare()
    function(*arguments)


def _dask(*arguments):
    from dask.__main__ import main

    sys.argv = ["dask", *map(str, arguments)]
    main()


def _sbc(*arguments):
    from dask_sbc.cli.main import main

    main(list(map(str, arguments)))


class Process:
    def __init__(self, log, environment, function, *arguments, prepare=None):
        self.log = log
        self._process = _FORKS.Process(target=_enter, args=(log, environment, prepare, function, arguments))
        self._process.start()
        self.pid, self.is_alive, self.terminate = self._process.pid, self._process.is_alive, self._process.terminate

    def wait(self):
        self._process.join(_PATIENCE)
        assert not self.is_alive(), f"it hangs: {self.log.read_text()}"
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self.wait()


class Cluster:
    """`prepare` runs in each worker as it starts. Every process gets `environment`."""

    def __init__(self, folder, environment, workers=1, prepare=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._environment, self._prepare = folder, _QUICK | environment, prepare
        self._port, self._started, self._count = free_port(), [], workers
        self.address = f"tcp://127.0.0.1:{self._port}"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()

    def client(self):
        return Client(self.address, set_as_default=False, timeout=_PATIENCE)

    def add_worker(self, environment=None):
        options = "--no-nanny", "--nthreads", 1, "--memory-limit", "2GB", "--local-directory", self.folder
        worker = self._spawn(environment, _dask, "worker", self.address, *_LOOPBACK, *options, prepare=self._prepare)
        self.workers.append(worker)
        wait_until(lambda: (worker.log.exists() and "Registered to" in worker.log.read_text()) or not worker.is_alive())
        return worker

    def command(self, *arguments, environment=None):
        return self._spawn(environment, _sbc, *arguments, "--scheduler", self.address)

    def run(self, *arguments):
        process = self.command(*arguments)
        assert process.wait() == 0, process.log.read_text()

    def strike(self, victim, client):
        """Kill with signal 9, and restart what a service manager would."""
        if victim == "client":
            client.kill()
        elif victim == "worker":
            self.workers.pop(0).kill()
            self.add_worker()
        else:
            for process in self.scheduler, *self.workers:  # workers exit when their scheduler does
                process.kill()
            self._start()

    def _start(self):
        self.scheduler, self.workers = self._spawn(None, _dask, "scheduler", "--port", self._port, *_LOOPBACK), []
        wait_until(lambda: self.scheduler.log.exists() and "Scheduler at" in self.scheduler.log.read_text())
        for _ in range(self._count):
            self.add_worker()

    def _spawn(self, environment, function, *arguments, prepare=None):
        log = self.folder / f"{len(self._started)}-{arguments[0]}.log"
        self._started.append(
            Process(log, self._environment | (environment or {}), function, *arguments, prepare=prepare)
        )
        return self._started[-1]


class Tripwire:
    """Holds a worker just before it writes its nth array or part, so that a fault strikes at a known point of a run."""

    def __init__(self, folder):
        self._armed, self._held = Path(folder) / "armed", Path(folder) / "held"

    def install(self):
        from dask_sbc.store.arrays import StoredArray
        from dask_sbc.store.parts import ResultPart

        write, write_part = StoredArray.write_rows, ResultPart.write
        ResultPart.write = lambda *arguments: self._pass() or write_part(*arguments)
        StoredArray.write_rows = lambda array, *arguments: self._pass() or write(array, *arguments)

    def arm(self, writes):
        self._armed.write_text(str(writes))

    def wait(self, client):
        wait_until(lambda: self._held.exists() or not client.is_alive())
        assert client.is_alive(), client.log.read_text()

    def release(self):
        self._held.unlink(missing_ok=True)

    def _pass(self):
        if not self._armed.exists():
            return
        self._armed.write_text(str(left := int(self._armed.read_text()) - 1))
        if not left:
            self._armed.rename(self._held)
            wait_until(lambda: not self._held.exists())
