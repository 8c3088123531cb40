"""The one error that users are meant to see, and the making of messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class SbcError(ValueError):
    """A wrong call, or an input or store that cannot be used. The message names the file and the cause."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def attempt(function: Callable[..., T], *arguments: Any) -> T | SbcError:
    """The result, or the error without its traceback, so that a task fails one item and does the others."""
    try:
        return function(*arguments)
    except SbcError as error:
        return SbcError(str(error))


@contextmanager
def blaming(what: object, action: str, *causes: type[BaseException]) -> Iterator[None]:
    """Turn a library's errors into one line that says what could not be done with which file."""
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
