"""`score`: compose queries from a reference, and write what explains them and what is left over."""

from typing import Any

from dask_sbc.cluster.connect import connect
from dask_sbc.cluster.run import running
from dask_sbc.flows.batch import Batch, is_current
from dask_sbc.flows.checks import nothing_usable
from dask_sbc.flows.fit import open_or_fit
from dask_sbc.flows.footage import check_names
from dask_sbc.flows.inputs import Location, Reading, Sources, find_inputs
from dask_sbc.flows.spans import Composer
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.reference import Reference, State
from dask_sbc.store.results import Results, ResultsManifest, Scoring, write_tables
from dask_sbc.store.writer import writing


def score(sources: Sources, reference: Reference | Sources, output: Location, **reading: Any) -> Results:
    """Compose each source from the reference.

    Run again, it does only the items that are new, changed, failed, or scored against something else.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    reference
        A fitted reference or its path. Any other source is fitted on the way, with default settings.
    output
        The results to make or extend.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.
    """
    folder, how = Folder.at(output), Reading(**reading)
    inputs = find_inputs(sources, how, folder)
    fitted = open_or_fit(reference, how, folder / "reference")
    with writing(folder, ResultsManifest()) as writer, connect():
        manifest = writer.manifest
        check_names(inputs.sources, {name: scored.item for name, scored in manifest.scored.items()}, folder)
        against = fitted()
        contents = against._contents
        scoring = Scoring(contents.settings, against.url, against.state)
        scoring_key = key_of(against.state)
        if manifest.scorings.get(scoring_key) != scoring:
            State(folder, against.state).write(contents)
            manifest.scorings[scoring_key] = scoring
        due = [source for source in inputs.sources if not is_current(manifest, source, scoring_key)]
        inputs.stage()
        with running("score") as run:
            run.figures.items_skipped = len(inputs.sources) - len(due)
            try:
                Batch(run, writer, Composer(against._state, contents.settings), scoring_key).score(due)
            finally:
                writer.commit()
                write_tables(folder, manifest)
        nothing_usable(inputs.sources, manifest.failed)
    return Results(folder.url)
