"""How a fit runs its steps. This executor runs them in the calling thread, and `cluster.executor` on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any


class Call:
    """One task, `function(*arguments)`, which is shown under `name` and adds `work` to the progress of its stage.

    The first arguments may be other calls, or lists of them. These are its `inputs`, and it is given their results.
    """

    def __init__(self, name: str, function: Callable[..., Any], *arguments: Any, work: float = 1) -> None:
        self.name, self.function, self.work = name, function, work
        self.inputs: list[Call | list[Call]] = list(takewhile(_is_input, arguments))
        self.arguments = arguments[len(self.inputs) :]


def _is_input(argument: Any) -> bool:
    return isinstance(argument[0] if isinstance(argument, list) and argument else argument, Call)


class Executor:
    """Runs calls one after another."""

    def run(self, stage: str, total: float, calls: Iterable[Call]) -> Iterator[Any]:
        """The results of the calls, in their order. Calls are drawn only as there is room, and add up to `total`."""
        return map(_result, calls)

    def skip(self, work: float) -> None:
        """Count work of the present stage that an earlier run has done."""


def _result(call: Call | list[Call]) -> Any:
    if isinstance(call, list):
        return [*map(_result, call)]
    return call.function(*map(_result, call.inputs), *call.arguments)
