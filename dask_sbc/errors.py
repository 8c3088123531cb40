"""The error that users are meant to see, and helpers for its messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class SbcError(ValueError):
    """A wrong call, or an input or store that cannot be used. The message names the file and the cause."""


def counted(count: int, noun: str) -> str:
    """A number with its noun: "1 item" or "2 items"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], most: int = 3) -> str:
    """The first few names, as in "a, b, c and 5 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def needs_extra(extra: str) -> str:
    """The end of a message that says how to install an optional dependency."""
    return f"needs the extra `{extra}`; install it with `pip install '.[{extra}]'` in a clone of dask_sbc"


def attempt(function: Callable[..., T], *arguments: Any) -> T | SbcError:
    """Call a function, and return its `SbcError` instead of raising it, so that one item does not fail a whole task."""
    try:
        return function(*arguments)
    except SbcError as error:
        return SbcError(str(error))


@contextmanager
def blaming(what: object, action: str, *causes: type[BaseException]) -> Iterator[None]:
    """Raise errors of the types `causes` as an `SbcError` that reads "WHAT: cannot ACTION: REASON"."""
    try:
        yield
    except SbcError:
        raise
    except BaseException as error:
        # S3's client has errors of its own for what would be an OSError on a disk.
        is_remote = OSError in causes and type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp"))
        if not (is_remote or isinstance(error, causes)):
            raise
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise SbcError(f"{what}: cannot {action}: {' '.join(reason.split())}") from error
