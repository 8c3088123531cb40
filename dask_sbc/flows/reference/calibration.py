"""Scoring held-out reference material against the rest, on the same graph as `score`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import map_items
from dask_sbc.composition.model import Encoder
from dask_sbc.detection.calibration import HeldOut
from dask_sbc.engine.composer import Composed
from dask_sbc.engine.holdout import HeldOutWindow, windows_to_hold_out
from dask_sbc.flows.scoring.graph import COMPOSE, Recipe, WindowRun, spans_of
from dask_sbc.monitoring.run import Run
from dask_sbc.store.contents import Contents, State
from dask_sbc.store.folder import Folder
from dask_sbc.store.shards import read_cells


class _StoredWindow(NamedTuple):
    """A held-out window as a query."""

    reference: Folder
    window: HeldOutWindow

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.window.shape

    def cells(self, encoder: Encoder) -> np.ndarray:
        return read_cells(self.reference, self.window.placed, self.window.start, self.window.stop)

    def keep(self, composed: Composed) -> HeldOut:
        return self.window.scored(composed.irregularity)


def calibrate(run: Run, state: State, contents: Contents, known: Sequence[HeldOut], first_item: int) -> list[HeldOut]:
    """Hold out the items from `first_item` on, and bring the `known` windows of earlier items up to date."""
    recipe, runs = Recipe(state, contents.settings, outlines=False), []
    for window in windows_to_hold_out(contents, known, first_item):
        query, edges = _StoredWindow(state.folder, window), (window.start, window.stop)
        runs.append(WindowRun("", query, window.size, edges, recipe, query.keep, window.exclusion))

    run.begin("Calibrating", len(runs))
    held_out = {(window.item, window.start): window for window in known}
    failure = f"{state.folder}: calibration failed (lower --size or give workers more memory)"
    for _, (scored,) in map_items(run.client, COMPOSE, runs, batches=spans_of, blame=lambda _: failure):
        held_out[scored.item, scored.start] = scored
        run.advance()
    return sorted(held_out.values())
