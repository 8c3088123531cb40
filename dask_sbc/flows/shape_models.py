"""`shapes fit` and `shapes score`: the mixture from store to store."""

import math
from typing import Any

import msgspec
import numpy as np

from dask_sbc.cluster.jobs import Crash, run_jobs, submit
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.errors import SbcError, blaming
from dask_sbc.flows.em import Climb, Plan, choose_components, fit_mixture
from dask_sbc.flows.estimator import seed_of
from dask_sbc.flows.inputs import Location
from dask_sbc.flows.mask_parts import Parts
from dask_sbc.media.source import filesystem, is_local
from dask_sbc.shapes.mixture import Mixture, posterior
from dask_sbc.shapes.packed import pack
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.masks import Masks, Origin, shape_text
from dask_sbc.store.shape_model import Fitted, Fitting, ShapeModelManifest, read_prototypes
from dask_sbc.store.tables import check_own_table, csv_bytes
from dask_sbc.store.writer import Writer, writing

SCORE_COLUMNS = ("mask", "component", "probability", "log_likelihood", "bits", *Origin._fields[1:])
_PROGRESS = "progress"
_ARRAYS = ("weights", "means", "pixel_weights")


class _Checkpoints:
    """Keeps every iteration in the store, and shows it."""

    def __init__(self, folder: Folder, run: Run, max_iter: int) -> None:
        self._folder, self._run, self._max_iter = folder, run, max_iter

    def resume(self, name: str) -> Climb | None:
        self._run.begin(f"EM {name}", self._max_iter)
        if not self._folder.exists(f"{name}.npz"):
            return None
        *arrays, history, converged = self._folder.read_tables(f"{name}.npz", *_ARRAYS, "history", "converged")
        self._run.advance(len(history))
        return Climb(Mixture(*arrays), tuple(history.tolist()), bool(converged))

    def record(self, name: str, climb: Climb) -> None:
        state = {"history": np.array(climb.history), "converged": np.array(climb.converged)}
        self._folder.write_tables(f"{name}.npz", {**vars(climb.mixture), **state})
        self._run.figures.likelihood = climb.history[-1]
        self._run.advance(note=f"iteration {len(climb.history)}, log-likelihood {climb.history[-1]:.3f}")


def fit_shapes(masks: Location, output: Location, fitting: Fitting, *, overwrite: bool = False) -> Fitted:
    """Fit a mixture to a masks store. An interrupted fit resumes from its last iteration."""
    store, folder = Masks(masks), Folder.at(output)
    key = key_of(store.key, store.shape, fitting)
    settings = {"masks": store.url, **msgspec.structs.asdict(fitting)}
    with writing(folder, ShapeModelManifest()) as writer:
        fitted = writer.manifest.fitted
        if fitted is not None and fitted.key != key and not overwrite:
            raise SbcError(f"{folder}: was fitted to other masks or settings; pass --overwrite, or another output")
        if fitted is None or fitted.key != key:
            with running("shapes fit", output=folder, settings=settings, sees=[store.url]) as run:
                journal = _Checkpoints(folder / _PROGRESS / key, run, fitting.max_iter)
                parts, components, bits = Parts.of(store.array).held(), fitting.components, dict[int, float]()
                if components is None:
                    components, bits = choose_components(parts, _plan(fitting, 1), journal)
                climb = fit_mixture(parts, _plan(fitting, components), journal, store.url)
            history, tried = list(climb.history), list(bits.items())
            fitted = Fitted(key, fitting, len(store), parts.shape, components, climb.converged, history, tried)
            _save(writer, fitted, climb.mixture)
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
    save_arrays(writer.folder, weights=mixture.weights, means=means, pixel_weights=pixel_weights)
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
    for start, rows in run_jobs(
        run.client,
        range(0, len(store), size),
        lambda start: submit(run.client, "score-masks", _score_chunk, store, start, mixture),
    ):
        if isinstance(rows, Crash):
            raise SbcError(f"{store.url}: cannot be scored: {rows}")
        early[start] = rows
        while due in early:
            file.write(early.pop(due))
            due += size
        run.figures.items_done += min(size, len(store) - start)
        run.advance(min(size, len(store) - start))


def _score_chunk(store: Masks, start: int, mixture: Mixture) -> bytes:
    words = pack(store[start : start + store.array.rows_per_chunk])
    shares, likelihoods = posterior(words, mixture.log_joint())
    bits = posterior(words, mixture.plain().log_joint())[1] / -math.log(2)
    columns = (column.tolist() for column in (shares.argmax(axis=1), shares.max(axis=1), likelihoods, bits))
    rows = zip(store.chunk_origins(start), *columns, strict=True)
    return csv_bytes((origin.name, *scores, *origin[1:]) for origin, *scores in rows)
