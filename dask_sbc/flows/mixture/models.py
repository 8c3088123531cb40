"""`shapes fit` and `shapes score`: fitting the mixture to a masks store, and scoring a store with it."""

import logging
import math
from typing import Any

import msgspec
import numpy as np

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.errors import SbcError, blaming
from dask_sbc.flows.mixture.em import NOT_CONVERGED, EMState, Plan, choose_components, fit_mixture
from dask_sbc.flows.mixture.estimator import seed_of
from dask_sbc.flows.mixture.partitions import Partitions
from dask_sbc.media.source import Location, filesystem, is_local
from dask_sbc.shapes.mixture import Mixture, posterior
from dask_sbc.shapes.packed import pack
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.masks import Masks, Origin, shape_text
from dask_sbc.store.shape_model import Fitted, Fitting, ShapeModelManifest, read_prototypes
from dask_sbc.store.tables import check_own_table, csv_bytes
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
SCORE_COLUMNS = ("mask", "component", "probability", "log_likelihood", "bits", *Origin._fields[1:])
_PROGRESS = "progress"
_ARRAYS = ("weights", "means", "pixel_weights")


class _Checkpoints:
    """Saves the EM state to the store after every iteration, and reports it as the run's progress."""

    def __init__(self, folder: Folder, run: Run, max_iter: int) -> None:
        self._folder, self._run, self._max_iter = folder, run, max_iter

    def resume(self, name: str) -> EMState | None:
        self._run.begin(f"EM {name}", self._max_iter)
        self._run.metrics.likelihoods = ()
        if not self._folder.exists(f"{name}.npz"):
            return None
        *arrays, history, converged = self._folder.read_tables(f"{name}.npz", *_ARRAYS, "history", "converged")
        self._run.metrics.likelihoods = tuple(history.tolist())
        self._run.advance(len(history))
        return EMState(Mixture(*arrays), tuple(history.tolist()), bool(converged))

    def record(self, name: str, em_state: EMState) -> None:
        state = {"history": np.array(em_state.history), "converged": np.array(em_state.converged)}
        self._folder.write_tables(f"{name}.npz", {**vars(em_state.mixture), **state})
        self._run.metrics.likelihoods = em_state.history
        self._run.advance(note=f"iteration {len(em_state.history)}, log-likelihood {em_state.history[-1]:.3f}")


def fit_shapes(masks: Location, output: Location, fitting: Fitting, *, overwrite: bool = False) -> Fitted:
    """Fit a mixture to a masks store. An interrupted fit resumes from its last iteration."""
    store, folder = Masks(masks), Folder.at(output)
    key = key_of(store.key, store.shape, fitting)
    settings = {"masks": store.url, **msgspec.structs.asdict(fitting)}
    with writing(folder, ShapeModelManifest()) as writer:
        fitted = writer.manifest.fitted
        if fitted is not None and fitted.key != key and not overwrite:
            raise SbcError(f"{folder}: was fitted to other masks or settings; pass --overwrite, or another output")
        if fitted is None or overwrite:
            with running("shapes fit", output=folder, settings=settings, sees=[store.url]) as run:
                checkpoint = _Checkpoints(folder / _PROGRESS / key, run, fitting.max_iter)
                partitions, components, bits = (
                    Partitions.of(store.array).persisted(),
                    fitting.components,
                    dict[int, float](),
                )
                if components is None:
                    components, bits = choose_components(partitions, _plan(fitting, 1), checkpoint)
                em_state = fit_mixture(partitions, _plan(fitting, components), checkpoint, store.url)
                run.metrics.likelihoods = em_state.history  # the best start need not be the last
            if not em_state.converged and fitting.tol > 0:
                logger.warning("%s", NOT_CONVERGED.format(fitting.max_iter))
            history, tried = list(em_state.history), list(bits.items())
            fitted = Fitted(key, fitting, len(store), partitions.shape, components, em_state.converged, history, tried)
            _save(writer, fitted, em_state.mixture)
        else:
            record_idle_run("shapes fit", folder, settings, len(store))
        folder.remove(_PROGRESS)
    return fitted


def _plan(fitting: Fitting, components: int) -> Plan:
    settings: dict[str, Any] = msgspec.structs.asdict(fitting)
    return Plan(**settings | {"components": components, "seed": seed_of(fitting.seed)})


def _save(writer: Writer[ShapeModelManifest], fitted: Fitted, mixture: Mixture) -> None:
    writer.manifest.fitted = None  # no reader may take a mix of an old model and the new
    writer.commit()
    for name in _ARRAYS:
        writer.folder.remove(name)
    means, pixel_weights = mixture.means.reshape(-1, *fitted.shape), mixture.pixel_weights.reshape(fitted.shape)
    grid = " ".join("tyx"[-len(fitted.shape) :])
    axes = {"weights": "component", "means": f"component {grid}", "pixel_weights": grid}
    save_arrays(writer.folder, axes, weights=mixture.weights, means=means, pixel_weights=pixel_weights)
    writer.manifest.fitted = fitted
    writer.commit()


def score_shapes(masks: Location, model: Location, output: Location) -> int:
    """Write a CSV row for each mask of a store, in the store's order, and return their number."""
    store, folder, target = Masks(masks), Folder.at(model), Folder.at(output)
    weights, means = read_prototypes(folder)
    if means.shape[1:] != store.shape[1:]:
        raise SbcError(
            f"{store.url}: holds masks of {shape_text(store.shape[1:])}, and {folder} is a model of "
            f"{shape_text(means.shape[1:])}; make the masks with --shape {shape_text(means.shape[1:])}"
        )
    mixture = Mixture(weights, means.reshape(len(weights), -1), load_arrays(folder, "pixel_weights")[0].ravel())
    fs, path = filesystem(target.url)
    with blaming(target, "be written", OSError):
        check_own_table(target, SCORE_COLUMNS)
        if is_local(target.url):
            fs.makedirs(target.parent.url, exist_ok=True)
    # The rows stream to a file that takes the output's place only when it is whole.
    with (
        running(
            "shapes score", table=target, settings={"masks": store.url, "model": folder.url}, sees=[store.url]
        ) as run,
        blaming(target, "be written", OSError),
    ):
        file = fs.open(path, "wb", autocommit=False)
        try:
            with file:
                _write_scores(run, store, mixture, file)
        except BaseException:
            file.discard()
            raise
        file.commit()
    return len(store)


def _write_scores(run: Run, store: Masks, mixture: Mixture, file: Any) -> None:
    run.begin("Scoring masks", len(store))
    file.write(csv_bytes([SCORE_COLUMNS]))
    size, due, early = store.array.rows_per_chunk, 0, {}
    work, starts = each("score-masks", _score_chunk, store, mixture), range(0, len(store), size)
    for start, rows in map_items(run.client, work, starts, blame=lambda _: f"{store.url}: cannot be scored"):
        early[start] = rows
        while due in early:
            file.write(early.pop(due))
            due += size
        run.metrics.items_done += min(size, len(store) - start)
        run.advance(min(size, len(store) - start))


def _score_chunk(start: int, store: Masks, mixture: Mixture) -> bytes:
    words = pack(store[start : start + store.array.rows_per_chunk])
    shares, likelihoods = posterior(words, mixture.log_joint())
    bits = posterior(words, mixture.plain().log_joint())[1] / -math.log(2)
    columns = (column.tolist() for column in (shares.argmax(axis=1), shares.max(axis=1), likelihoods, bits))
    rows = zip(store.chunk_origins(start), *columns, strict=True)
    return csv_bytes((origin.name, *scores, *origin[1:]) for origin, *scores in rows)
