import hashlib
import os
import tempfile
from pathlib import Path

# Numba does not notice when a kernel's callee in another file changes, so each version of the kernels gets its own cache.
_PACKAGE = Path(__file__).parents[1] / "dask_sbc"
_KERNELS = b"".join(text for path in sorted(_PACKAGE.rglob("*.py")) if b"numba" in (text := path.read_bytes()) or b".jit " in text)
os.environ["NUMBA_CACHE_DIR"] = f"{tempfile.gettempdir()}/dask-sbc-tests-{hashlib.sha256(_KERNELS).hexdigest()[:12]}"
os.environ["DASK_SBC__DASHBOARD_ADDRESS"] = "127.0.0.1:0"
