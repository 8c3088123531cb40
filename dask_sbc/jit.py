"""Numba decorators. Kernels are serial, release the GIL, and are cached on disk until a source they use changes."""

import ast
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba.core.caching import FunctionCache, IndexDataCacheFile

F = TypeVar("F", bound=Callable[..., Any])
intrinsic: Any = numba.extending.intrinsic  # its own type counts the typing context as an argument
_PACKAGE = Path(__file__).parent


def kernel(function: F, **options: Any) -> F:
    """Compile a function that Python calls. Dask supplies the parallelism."""
    options.update(nogil=True, error_model="numpy")
    compiled: Any = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # no folder can hold the cache, or there are no sources to key it on
        compiled._cache = _KernelCache(function)  # `cache=True` puts numba's own here
    return cast(F, compiled)


def inner(function: F) -> F:
    """Compile a function that only kernels call, and that allocates nothing.

    Without numba's runtime, passing an array costs no atomic reference count.
    """
    internal: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", forceinline=True, **internal)(function))


class _KernelCache(FunctionCache):
    """Numba's cache looks at the kernel's own file only, though callees and constants from others are compiled in."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _digest_with_imports(Path(inspect.getfile(function)))
        self._cache_file = _CacheFiles(self.cache_path, self._impl.filename_base, stamp)


class _CacheFiles(IndexDataCacheFile):
    """A kernel's cache files. A stale, damaged or unreadable one is a cache miss.

    Numba reuses the names of code files, and writes the index first. So after a crash, or beside another process, a
    fresh index may point to old code. Each code file therefore records the source hash and signature it was built from.
    """

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk, or another user's files
            super().save(key, (self._source_stamp, key, data))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            stamp, saved_key, data = super().load(key)
            if (stamp, saved_key) == (self._source_stamp, key):
                return data
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):  # so that `save` replaces a damaged index
            return super()._load_index()
        return {}


def _digest_with_imports(file: Path) -> str:
    """A hash of a source file and of all the package's files that it imports, directly or through others."""
    sources: dict[Path, bytes] = {}
    due = [file]
    while due:
        if (path := due.pop()) not in sources:
            sources[path] = path.read_bytes()
            due.extend(_imported_files(path, sources[path]))
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()


@cache
def _imported_files(file: Path, source: bytes) -> list[Path]:
    modules = (module for module in _imported_modules(file, source) if module.is_relative_to(_PACKAGE))
    return [path for module in modules for path in (Path(f"{module}.py"), module / "__init__.py") if path.is_file()]


def _imported_modules(file: Path, source: bytes) -> Iterator[Path]:
    """The path, less its suffix, of each name that is imported. In `from a import b`, b may be a module too.

    A kernel sees only what its module imports at the top level. To walk the whole tree would slow each process's start.
    """
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            yield from (_PACKAGE.parent.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            root = file.parents[node.level - 1] if node.level else _PACKAGE.parent
            module = root.joinpath(*(node.module or "").split("."))
            yield from (module, *(module / alias.name for alias in node.names))
