"""Kernels compile on any processor, and wherever their cache can or cannot go. A stale cache is never used."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import caching

from dask_sbc import jit
from dask_sbc.jit import kernel


def double(value):
    return 2 * value


def test_a_kernel_is_compiled_once_and_then_read_from_the_cache():
    assert kernel(double)(3) == 6
    again = kernel(double)
    assert again(4) == 8 and sum(again.stats.cache_hits.values()) == 1


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    compiled = kernel(double)
    assert compiled(3) == 6 and compiled.stats.cache_path is None


SOURCES = {
    "__init__.py": "",
    "unrelated.py": "LIMIT = 1",
    "constants.py": "STEP = 1",
    "deep/__init__.py": "",
    "deep/callee.py": """
from dask_sbc.jit import inner
from .. import constants

@inner
def step(value):
    return value + constants.STEP
""",
    "caller.py": """
from dask_sbc.deep.callee import step
from dask_sbc.jit import kernel

@kernel
def tenfold(value):
    return 10 * step(value)
""",
}


@pytest.fixture
def package(tmp_path):
    """A small package with the real `jit.py`, whose one kernel is in the cache."""
    root = tmp_path / "dask_sbc"
    (root / "deep").mkdir(parents=True)
    shutil.copy(jit.__file__, root)
    for name, text in SOURCES.items():
        (root / name).write_text(text)
    assert run(root) == "30 compiled"
    return root


def run(package):
    script = "from dask_sbc.caller import tenfold as f; print(f(2), 'cached' if f.stats.cache_hits else 'compiled')"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package / "cache")}
    command = [sys.executable, "-B", "-c", script]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).strip()


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_a_kernel_follows_its_callees_and_their_constants_and_nothing_else(package):
    edit(package / "deep/callee.py", "+", "-")
    assert run(package) == "10 compiled"
    edit(package / "constants.py", "1", "5")
    assert run(package) == "-30 compiled"
    edit(package / "unrelated.py", "1", "5")
    assert run(package) == "-30 cached"


def test_old_code_under_a_new_index_is_not_run(package):
    """This is what a worker finds while another has written the index and not yet the code."""
    (code,) = package.rglob("*.nbc")
    old = code.read_bytes()
    edit(package / "caller.py", "10", "20")
    assert run(package) == "60 compiled"
    code.write_bytes(old)
    assert run(package) == "60 compiled"


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_a_miss(package, files):
    (path,) = package.rglob(files)
    path.write_bytes(path.read_bytes()[:40])
    assert [run(package), run(package)] == ["30 compiled", "30 cached"]
    path.unlink()
    path.mkdir()  # not even root can read or replace this
    assert run(package) == "30 compiled"


def test_the_vector_kernels_are_right_without_vector_extensions():
    oracles = (
        "composition/test_index.py::test_distance_equals_the_oracle",
        "flows/test_mixture.py::test_the_kernels_do_not_overflow_on_full_masks",
    )
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *oracles],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
