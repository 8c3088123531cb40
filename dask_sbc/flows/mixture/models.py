"""`shapes fit` and `shapes score`: fitting the mixture to a masks store, drawing it, and scoring a store with it."""

import logging
import math
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from sklearn.utils import check_random_state

from dask_sbc.cluster.executor import ClusterExecutor
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.engine.executor import Call
from dask_sbc.errors import SbcError
from dask_sbc.flows.mixture.em import NOT_CONVERGED, EMOptions, EMState, Partitions, choose_components, fit_mixture
from dask_sbc.media.drawing import chart, grey_panel, montage, picture_bytes
from dask_sbc.media.source import Location
from dask_sbc.shapes.mixture import Mixture, posterior
from dask_sbc.shapes.packed import pack
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import check_own_table, csv_bytes
from dask_sbc.store.manifest import key_of
from dask_sbc.store.shapes import (
    ARRAYS,
    MaskOrigin,
    Masks,
    MixtureOptions,
    MixtureSummary,
    ShapeModel,
    ShapeModelManifest,
    finish_replacing,
    shape_text,
)
from dask_sbc.store.writer import writing

logger = logging.getLogger(__name__)
PICTURE = "prototypes.png"
SCORE_COLUMNS = ("mask", "component", "probability", "log_likelihood", "bits", *MaskOrigin._fields[1:])
_PROGRESS = "progress"
_MAX_SHOWN, _SLICES, _WIDTH = 64, 4, 1120


class _StoredCheckpoints:
    """Saves the EM state to the store after every iteration, and reports it as the run's progress."""

    def __init__(self, folder: Folder, run: Run, max_iter: int) -> None:
        self._folder, self._run, self._max_iter = folder, run, max_iter

    def resume(self, name: str) -> EMState | None:
        self._run.begin(f"EM {name}", self._max_iter)
        self._run.metrics.likelihoods = ()
        if not self._folder.exists(f"{name}.npz"):
            return None
        *arrays, history, converged = self._folder.read_tables(f"{name}.npz", *ARRAYS, "history", "converged")
        self._run.metrics.likelihoods = tuple(history.tolist())
        self._run.advance(len(history))
        return EMState(Mixture(*arrays), tuple(history.tolist()), bool(converged))

    def record(self, name: str, state: EMState) -> None:
        progress = {"history": np.array(state.history), "converged": np.array(state.converged)}
        self._folder.write_tables(f"{name}.npz", vars(state.mixture) | progress)
        self._run.metrics.likelihoods = state.history
        self._run.advance(note=f"iteration {len(state.history)}, log-likelihood {state.history[-1]:.3f}")


def seed_of(random_state: Any) -> int:
    """Draw a seed from a `random_state` of scikit-learn, so that the command and the estimator agree."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def fit_shapes(masks: Location, output: Location, options: MixtureOptions, overwrite: bool = False) -> MixtureSummary:
    """Fit a mixture to a masks store, and draw it. An interrupted fit resumes from its last iteration."""
    store, folder = Masks(masks), Folder.at(output)
    key, settings = key_of(store.key, store.shape, options), {"masks": store.url, **msgspec.structs.asdict(options)}
    with writing(folder, ShapeModelManifest()) as writer:
        stored = writer.manifest.fitted
        if stored is None or overwrite:
            with running("shapes fit", output=folder, settings=settings, sees=[store.url]) as run:
                model = _fit(run, store, options, key, folder / _PROGRESS / key)
            model.write(writer)
        elif stored.key == key:
            record_idle_run("shapes fit", folder, settings, len(store))
            finish_replacing(writer)
            model = ShapeModel.read(folder)
        else:
            raise SbcError(f"{folder}: was fitted to other masks or settings; pass --overwrite, or another output")
        folder.remove(_PROGRESS)
        folder.write(PICTURE, draw_model(model))
    return model.summary


def _fit(run: Run, store: Masks, options: MixtureOptions, key: str, progress: Folder) -> ShapeModel:
    checkpoints = _StoredCheckpoints(progress, run, options.max_iter)
    partitions = Partitions.of(store.array).persisted()
    em = EMOptions(1, options.pixel_weights, options.n_init, options.max_iter, options.tol, seed_of(options.seed))
    k, bits = (options.components, {}) if options.components else choose_components(partitions, em, checkpoints)
    state = fit_mixture(partitions, replace(em, components=k), checkpoints, store.url)
    run.metrics.likelihoods = state.history  # the best initialisation need not be the last
    if not state.converged and options.tol > 0:
        logger.warning("%s", NOT_CONVERGED.format(options.max_iter))
    outcome = state.converged, list(state.history), list(bits.items())
    return ShapeModel.of(MixtureSummary(key, options, len(store), partitions.shape, k, *outcome), state.mixture)


def draw_model(model: ShapeModel) -> bytes:
    """A PNG of the prototypes, both kinds of weights, the convergence and the choice of K."""
    summary, weights, means, pixel_weights = model
    columns = 8 if means.ndim == 3 else 3
    size, top = (_WIDTH // columns, 164), pixel_weights.max()
    panels = [grey_panel(f"{k}: {weights[k]:.1%}", _flat(mean), 1, size) for k, mean in enumerate(means[:_MAX_SHOWN])]
    title = "Mean log-likelihood" + (f" of {summary.masks:,} masks" if summary.masks else "")
    charts = [
        grey_panel(f"Pixel weights, 0 to {top:.2f}", _flat(pixel_weights), top),
        chart("Weights", "component", list(enumerate(weights)), bars=True),
        chart(title, "iteration" + " (not converged)" * (not summary.converged), list(enumerate(summary.history, 1))),
    ]
    if summary.held_out_bits:
        charts.append(chart("Held-out bits", f"K (chosen: {summary.components})", summary.held_out_bits))
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    return picture_bytes(montage([*rows, charts]), "PNG")


def _flat(values: np.ndarray) -> np.ndarray:
    """Make a prototype 2-D: a volume becomes a row of a few of its slices."""
    slices = values.reshape(-1, *np.atleast_2d(values).shape[-2:])
    return np.hstack(list(slices[np.unique(np.linspace(0, len(slices) - 1, _SLICES).round().astype(int))]))


def score_shapes(masks: Location, model: Location, output: Location) -> int:
    """Write a CSV row for each mask of a store, in the store's order, and return their number."""
    store, table = Masks(masks), Folder.at(output)
    summary, weights, means, pixel_weights = ShapeModel.read(folder := Folder.at(model))
    if summary.shape != store.shape[1:]:
        raise SbcError(
            f"{store.url}: holds masks of {shape_text(store.shape[1:])}, and {folder} is a model of "
            f"{shape_text(summary.shape)}; make the masks with --shape {shape_text(summary.shape)}"
        )
    check_own_table(table, SCORE_COLUMNS)
    mixture = Mixture(weights, means.reshape(len(weights), -1), pixel_weights.ravel())
    settings = {"masks": store.url, "model": folder.url}
    with running("shapes score", table=table, settings=settings, sees=[store.url]) as run, table.streaming("") as file:
        file.write(csv_bytes([SCORE_COLUMNS]))
        size = store.array.rows_per_chunk
        calls = (
            Call("score-masks", _score_chunk, start, store, mixture, work=min(size, len(store) - start))
            for start in range(0, len(store), size)
        )
        for rows in ClusterExecutor(run, store.url, "add memory").run("Scoring masks", len(store), calls):
            file.write(rows)
            run.metrics.items_done = min(len(store), run.metrics.items_done + size)
    return len(store)


def _score_chunk(start: int, store: Masks, mixture: Mixture) -> bytes:
    words = pack(store[start : start + store.array.rows_per_chunk])
    shares, likelihoods = posterior(words, mixture.log_joint())
    bits = posterior(words, mixture.plain().log_joint())[1] / -math.log(2)
    columns = (column.tolist() for column in (shares.argmax(axis=1), shares.max(axis=1), likelihoods, bits))
    rows = zip(store.chunk_origins(start), *columns, strict=True)
    return csv_bytes((origin.name, *scores, *origin[1:]) for origin, *scores in rows)
