"""Scoring held-out reference material against the rest, on the same graph as `score`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import map_items
from dask_sbc.cluster.run import Run
from dask_sbc.detection.calibration import HeldOut
from dask_sbc.engine.composer import Composed
from dask_sbc.engine.holdout import HeldOutWindow, thinned, windows_to_hold_out
from dask_sbc.flows.reference.additions import Addition
from dask_sbc.flows.reference.channels import fit_channels, mapper_of
from dask_sbc.flows.scoring.graph import COMPOSE, Recipe, WindowRun, spans_of
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import ReferenceManifest, calibration_of
from dask_sbc.store.shards import read_cells
from dask_sbc.store.state import State


class _StoredWindow(NamedTuple):
    """A held-out window as a query."""

    reference: Folder
    window: HeldOutWindow
    settings: Settings

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.window.shape

    def cells(self) -> np.ndarray:
        return read_cells(self.reference, self.window.placed, self.window.start, self.window.stop)

    def keep(self, windows: Iterable[Composed]) -> HeldOut:
        (composed,) = windows
        return self.window.scored(composed.irregularity, self.settings)


def calibrate(
    run: Run, state: State, contents: Contents, manifest: ReferenceManifest, first_item: int | None, rate: float
) -> None:
    """Enter in the manifest how held-out material scores. The items from `first_item` on are new, if any are."""
    earlier = {*manifest.held_out, *manifest.held_out_pretrained}
    manifest.held_out = _hold_out(run, state, contents, manifest.held_out, first_item, rate)
    known, manifest.held_out_pretrained = manifest.held_out_pretrained, []
    if contents.pretrained:
        pretrained = State(state.folder, contents.pretrained)
        manifest.held_out_pretrained = _hold_out(run, pretrained, pretrained.read(), known, first_item, rate)
    if first_item and manifest.state and contents.settings.has_channels:
        rescored = {window.item for window in {*manifest.held_out, *manifest.held_out_pretrained} - earlier}
        threshold = calibration_of(manifest, contents.settings).threshold(rate) or 0
        addition = Addition(State(state.folder, manifest.state), state, contents, first_item, rescored, threshold)
        if addition.enter(manifest, mapper_of(run, state)):
            return
    fit_channels(run, state, contents, manifest, is_new=first_item is not None)


def _hold_out(
    run: Run, state: State, contents: Contents, known: Sequence[HeldOut], first_item: int | None, rate: float
) -> list[HeldOut]:
    if first_item is not None:
        known = thinned(known, contents.settings, rate) if first_item else []
    recipe, runs = Recipe(state, contents.settings, outlines=False), []
    for window in windows_to_hold_out(contents, known, first_item, rate):
        query, edges = _StoredWindow(state.folder, window, contents.settings), (window.start, window.stop)
        runs.append(WindowRun("", query, window.size, edges, recipe, query.keep, window.exclusion))

    run.begin("Calibrating", len(runs))
    held_out = {(window.item, window.start): window for window in known}
    failure = f"{state.folder}: calibration failed (lower --size or give workers more memory)"
    for _, scored in map_items(run.client, COMPOSE, runs, batches=spans_of, blame=lambda _: failure):
        held_out[scored.item, scored.start] = scored
        run.advance()
    return sorted(held_out.values())
