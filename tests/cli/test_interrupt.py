"""Ctrl-C or SIGTERM ends a command with one line and no process left, and the command then resumes."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

import dask_sbc as sbc
from tests.support import synthetic
from tests.support.processes import wait_until

# Workers import this too. The write of a second chunk never ends, as a long kernel would not.
COMMAND = """
import pathlib, signal, threading
from dask_sbc.cli.main import main
from dask_sbc.store.arrays import StoredArray

def write_rows(array, start, rows, write=StoredArray.write_rows):
    if start:
        pathlib.Path("busy").touch()
        threading.Event().wait()
    write(array, start, rows)

StoredArray.write_rows = write_rows
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
    main()
"""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("workers", "moment", "send", "number"),
    [
        (0, "busy", os.killpg, signal.SIGINT),
        (2, "busy", os.killpg, signal.SIGINT),
        (2, "starting", os.killpg, signal.SIGINT),
        (1, "busy", os.kill, signal.SIGTERM),  # as timeout and Kubernetes do
        (1, "busy", os.killpg, signal.SIGTERM),  # as systemd and Slurm do
    ],
)
def test_a_signal(tmp_path, client, workers, moment, send, number):
    clip = np.tile(synthetic.clip(0, 4, 32, 32), (3, 8, 8, 1))
    np.save(tmp_path / "clip.npy", clip)
    (tmp_path / "command.py").write_text(COMMAND)
    command = [sys.executable, "command.py", "ingest", "clip.npy", "-o", "corpus"]
    command += ["--workers", str(workers)] if workers else []
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            is_due = (tmp_path / "busy").exists if moment == "busy" else lambda: len(process.children()) > workers
            wait_until(lambda: is_due() or process.poll() is not None)
            children = process.children(recursive=True)
            send(process.pid, number)
            lines = process.communicate(timeout=300)[1].splitlines()
            wait_until(lambda: all(map(is_gone, children)))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 128 + number
    (line,) = [line for line in lines if not line.startswith(("Dashboard:", "Decoding:"))]
    assert line.startswith("Interrupted.")
    (record,) = tmp_path.glob("corpus/runs/*.json")
    assert json.loads(record.read_text())["outcome"] == "interrupted"
    np.testing.assert_array_equal(sbc.ingest(tmp_path / "clip.npy", tmp_path / "corpus")["clip.npy"], clip)
