"""Progress within a job that has not finished: its tasks tell the client of each part that they have done."""

import uuid
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from distributed import Client, get_worker

_TOPIC = "sbc-parts"  # one for all runs, since the scheduler keeps every topic for good
_listening: "WeakValueDictionary[str, Parts]" = WeakValueDictionary()


class PartReporter(NamedTuple):
    """Called in a task with the name of a finished part and its size. One unit of size is `weight` of progress."""

    job: str
    weight: float

    def __call__(self, part: str, size: float) -> None:
        with suppress(ValueError):  # not on a worker
            get_worker().log_event(_TOPIC, {"job": self.job, "part": part, "amount": size * self.weight})


class Parts:
    """The finished parts of one job. A part that is done twice, as after a worker's death, counts once."""

    def __init__(self, weight: float, reporter: PartReporter | None = None) -> None:
        self.reporter = reporter or PartReporter(uuid.uuid4().hex, weight)
        self.amounts: dict[str, float] = {}
        _listening[self.reporter.job] = self


def listen_for_parts(client: Client) -> None:
    client.subscribe_topic(_TOPIC, _receive)


def _receive(event: tuple[float, dict[str, Any]]) -> None:
    _, message = event
    if parts := _listening.get(message["job"]):
        parts.amounts[message["part"]] = message["amount"]
