"""One run of a command: its cluster, and its figures as it goes."""

import logging
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from distributed import Client, span
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dask_sbc.cluster.connect import connect

logger = logging.getLogger(__name__)
_LOG_SECONDS = 10.0


@dataclass
class Figures:
    """`done` of `total` is the progress of the present stage."""

    command: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    started: float = field(default_factory=time.time)
    stage: str = ""
    done: float = 0
    total: float = 0
    items_done: int = 0
    items_skipped: int = 0
    items_failed: int = 0
    frames: int = 0
    likelihood: float | None = None


class Run:
    """Shows a bar on a terminal, and writes log lines elsewhere."""

    def __init__(self, command: str, client: Client, bar: Progress) -> None:
        self.client, self.figures, self._bar = client, Figures(command), bar
        self._task, self._logged = bar.add_task(command, total=None), time.monotonic()

    def begin(self, stage: str, total: float) -> None:
        self.figures.stage, self.figures.done, self.figures.total = stage, 0, total
        self._bar.reset(self._task, total=total, description=stage)

    def advance(self, amount: float = 1, note: str = "") -> None:
        figures = self.figures
        figures.done += amount
        self._bar.update(self._task, completed=figures.done, description=f"{figures.stage} {note}")
        if self._bar.disable and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            logger.info("%s: %.0f%% %s", figures.stage, 100 * figures.done / max(figures.total, 1), note)

    def fail(self, message: str) -> None:
        self.figures.items_failed += 1
        logger.error("%s", message)


@contextmanager
def running(command: str) -> Iterator[Run]:
    with ExitStack() as stack:
        client = stack.enter_context(connect())
        stack.enter_context(span(f"sbc {command}"))
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        console = Console(stderr=True, force_jupyter=False)
        bar = Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty())
        yield Run(command, client, bar if bar.disable else stack.enter_context(bar))
