"""How a fit runs its steps. This executor runs them in the calling thread, and `cluster.executor` on a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Call(NamedTuple):
    """One task, shown under `name`. If it has `inputs`, its function is given the list of their results.

    `work` is what it adds to the progress of its stage.
    """

    name: str
    function: Callable[..., Any]
    work: float = 1
    inputs: Sequence["Call"] = ()


class Executor:
    """Runs calls one after another."""

    def run(self, stage: str, total: float, calls: Iterable[Call]) -> Iterator[Any]:
        """The results of the calls, in their order. Calls are drawn only as there is room, and add up to `total`."""
        return map(_result, calls)

    def skip(self, work: float) -> None:
        """Count work of the present stage that an earlier run has done."""


def _result(call: Call) -> Any:
    return call.function([*map(_result, call.inputs)]) if call.inputs else call.function()
