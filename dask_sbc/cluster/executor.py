"""The executor that runs calls on the cluster, and gives their results in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dask_sbc.cluster.run import Run
from dask_sbc.cluster.tasks import graph_of, map_items
from dask_sbc.engine.executor import Call, Executor


@dataclass(frozen=True)
class ClusterExecutor(Executor):
    """Shows its progress in `progress`. `output` is named when a task crashes its worker, with the `advice`."""

    progress: Run
    output: object
    advice: str = "lower --size or sbc.shard-bytes, or add memory"

    def run(self, stage: str, total: float, calls: Iterable[Call]) -> Iterator[Any]:
        self.progress.begin(stage, total)
        failure = f"{self.output}: {stage.lower()} failed ({self.advice})"
        work, finished, turn = graph_of(lambda numbered: numbered[1]), {}, 0
        for (number, call), result in map_items(self.progress.client, work, enumerate(calls), blame=lambda _: failure):
            self.progress.advance(call.work)
            finished[number] = result
            while turn in finished:
                yield finished.pop(turn)
                turn += 1

    def skip(self, work: float) -> None:
        self.progress.advance(work)
