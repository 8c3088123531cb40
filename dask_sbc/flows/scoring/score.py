"""`score`: compose queries from a reference, and write what explains them and what is left over."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Unpack

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.engine.options import FitOptions, check_rate
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.checks import nothing_usable
from dask_sbc.flows.inputs.finding import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.inputs.probing import check_names, renamed
from dask_sbc.flows.reference.fit import open_or_fit
from dask_sbc.flows.scoring.batch import Batch, is_current, item_key
from dask_sbc.flows.scoring.providers import OWN_REFERENCES, FromItself, FromReference, Prior, ReferenceProvider
from dask_sbc.flows.scoring.thresholding import add_events, awaiting_events, set_threshold
from dask_sbc.media.source import Location
from dask_sbc.monitoring.run import record_idle_run, running
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import Reference, Snapshot
from dask_sbc.store.results import Results, ResultsManifest, write_tables
from dask_sbc.store.writer import Writer, writing


def score(
    sources: Sources,
    reference: Reference | Sources | None,
    output: Location,
    *,
    shape_prior: Location | None = None,
    false_alarm_rate: float | None = None,
    threshold: float | None = None,
    again: bool = False,
    mirror: bool = False,
    size: int | None = None,
    fps: float | None = None,
    ignore: Location | None = None,
    **reading: Unpack[ReadingOptions],
) -> Results:
    """Compose each source from the reference.

    Run again, it does only the items that are new, changed, failed, or scored against something else.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    reference
        A fitted reference or its path. Any other source is fitted on the way. With None, each part of an item is
        composed from the rest of that item.
    output
        The results to make or extend.
    shape_prior
        A model from `dask-sbc shapes fit`, which prices the regions' shapes.
    false_alarm_rate
        The share of normal images or minutes that may be flagged, if not the reference's. Changing it searches
        nothing again.
    threshold
        The score above which items are flagged, in place of the one that a false-alarm rate gives.
    again
        Discard these sources' results and score them anew, for instance after a file of theirs was lost.
    mirror, size, fps, ignore
        As in `fit`, for a reference that is fitted on the way and for None.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    results
        A mapping from item name to result, with `summary`, `failed` and `url`.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> gravel = data.gravel()
    >>> good = {"left": gravel[:64, :64], "right": gravel[:64, 64:128]}
    >>> results = sbc.score({"copy": gravel[:64, :64], "brick": data.brick()[:64, :64]}, good, "scored")
    >>> results["copy"].ges_lower > results["brick"].ges_lower
    True
    """
    if output is None:
        raise SbcError("output must be a path or URL, not None; to work in memory, use compose or Detector.predict")
    check_rate(false_alarm_rate)
    if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold < math.inf):
        raise SbcError(f"--threshold must be a number above 0, not {threshold}")
    if None not in (threshold, false_alarm_rate):
        raise SbcError("--threshold sets the threshold and --false-alarm-rate derives it; choose one")
    threshold = None if threshold is None else float(threshold)
    folder, how, options = Folder.at(output), Reading(**reading), FitOptions.of(size, fps, mirror, ignore)
    inputs = find_inputs(sources, how, folder)
    prior = None if shape_prior is None else Prior.read(Folder.at(shape_prior))
    fitted: Callable[[], Snapshot] | None = None
    if reference is not None:
        fitted = open_or_fit(reference, how, options, folder / "reference")
    elif false_alarm_rate is not None:
        raise SbcError("--false-alarm-rate needs a reference of normal material; with --self, give --threshold")
    with writing(folder, ResultsManifest()) as writer, sharing_a_cluster():
        check_names(inputs.sources, {name: scored.item for name, scored in writer.manifest.scored.items()}, folder)
        provider: ReferenceProvider = FromItself(folder, options, threshold, prior)
        if fitted is not None:
            snapshot = fitted()
            if threshold is None:
                snapshot.warn_if_too_small(false_alarm_rate)
            provider = FromReference(folder, snapshot, threshold or snapshot.threshold(false_alarm_rate), prior)
        if again:
            _discard(writer, inputs, provider)
        writer.manifest.forget_past_failures(inputs.sources)
        try:
            _score(writer, inputs, provider)
            folder.remove(OWN_REFERENCES)
            _refuse_if_all_failed(writer.manifest, inputs)
        finally:
            for name in renamed(inputs.sources, {name: row.item for name, row in writer.manifest.scored.items()}):
                del writer.manifest.scored[name]
            writer.commit()
            write_tables(folder, writer.manifest)
    return Results(folder.url)


def _refuse_if_all_failed(manifest: ResultsManifest, inputs: Inputs) -> None:
    """The fault then lies with the call, so it is not held against the results of sources that have not changed."""
    try:
        nothing_usable(inputs.sources, manifest.failed)
    except SbcError:
        for source in inputs.sources:
            if source.name in manifest.scored and manifest.scored[source.name].item.source == source:
                manifest.forget_failure(source.name)
        raise


def _discard(writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider) -> None:
    """Remove what this run would reuse. Any other result stays until a new one takes its place."""
    for source in inputs.sources:
        if is_current(writer.manifest, source, provider.key):
            writer.manifest.withdraw(source.name)
    writer.commit()  # first, so that the manifest never names what has gone
    for source in inputs.sources:
        writer.folder.remove(f"items/{item_key(source, provider.key)}")


def _score(writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider) -> None:
    manifest = writer.manifest
    manifest.scorings[provider.key] = provider.scoring
    set_threshold(manifest, provider.key, provider.threshold)
    due = []
    for source in inputs.sources:
        if is_current(manifest, source, provider.key):
            manifest.forget_failure(source.name)
        else:
            due.append(source)
    against = {"reference": provider.scoring.reference, "shape_prior": provider.scoring.shape_prior}
    settings = {**against, "scoring": provider.key, "threshold": provider.threshold}
    if not due and not awaiting_events(manifest):
        record_idle_run("score", writer.folder, settings, len(inputs.sources))
        return
    inputs.stage()
    sees = [*inputs.samples(), *filter(None, [provider.scoring.reference])]
    with running("score", output=writer.folder, settings=settings, sees=sees) as run:
        run.metrics.items_skipped = len(inputs.sources) - len(due)
        Batch(run, writer, provider).score(due)
        add_events(run, writer)
