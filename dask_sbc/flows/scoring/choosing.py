"""Which of a run's sources are to be scored, given what the results hold already."""

from collections.abc import Iterator, Sequence

from dask_sbc.errors import attempt
from dask_sbc.flows.scoring.batch import is_current
from dask_sbc.media.digests import content_digest
from dask_sbc.media.source import Source
from dask_sbc.store.results import Forgotten, ResultsManifest


def due_sources(manifest: ResultsManifest, sources: Sequence[Source], scoring: str, only_new: bool) -> list[Source]:
    """Those without a result of this scoring, or with `only_new` of any. The others' failures are over."""
    due = []
    for source in _not_forgotten(manifest, sources):
        scored = manifest.scored.get(source.name)
        if is_current(manifest, source, scored.scoring if scored and only_new else scoring):
            manifest.forget_failure(source.name)
        else:
            due.append(source)
    return due


def _not_forgotten(manifest: ResultsManifest, sources: Sequence[Source]) -> Iterator[Source]:
    """The sources but for forgotten files, which are known by name or URL, and also if they were moved or touched."""
    names = {mark.url: name for name, mark in manifest.forgotten.items()}
    for source in sources:
        name = names.get(source.url, source.name)
        mark = manifest.forgotten.get(name)
        if mark is None:
            yield source
        elif (mark.url, mark.revision) != (source.url, source.revision):
            if mark.digest == attempt(content_digest, source):
                manifest.forgotten[name] = Forgotten(source.url, source.revision, mark.digest)
            else:
                if mark.url == source.url:
                    del manifest.forgotten[name]
                yield source
