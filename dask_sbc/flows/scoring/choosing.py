"""Which of a run's sources are to be scored, given what the results hold already."""

from collections.abc import Iterator, Sequence

from dask_sbc.errors import attempt
from dask_sbc.flows.scoring.batch import item_key
from dask_sbc.media.digests import content_digest
from dask_sbc.media.source import Source, names_by_path
from dask_sbc.store.results_manifest import Forgotten, ResultsManifest


def due_sources(
    manifest: ResultsManifest, sources: Sequence[Source], scoring: str, threshold: float | None, only_new: bool
) -> list[Source]:
    """Those without a result of this scoring that holds what is to be kept, or with `only_new` without any result.

    The others' failures are over.
    """
    due = []
    for source in _not_forgotten(manifest, sources):
        scored = manifest.scored.get(source.name)
        if (
            scored is not None
            and scored.key == item_key(source, scored.scoring if only_new else scoring)
            and (only_new or scored.tag.serves(threshold if manifest.keep == "events" else None))
        ):
            manifest.forget_failure(source.name)
        else:
            due.append(source)
    return due


def _not_forgotten(manifest: ResultsManifest, sources: Sequence[Source]) -> Iterator[Source]:
    """The sources but for forgotten files, which are known by name or URL, and also if they were moved or touched."""
    for source in sources:
        name = forgotten_name(manifest, source)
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


def forgotten_name(manifest: ResultsManifest, source: Source) -> str:
    """The name under which the source's file was forgotten, if it was. Another --root may have given it."""
    for name in names_by_path(source.url) if manifest.forgotten else ():
        if name in manifest.forgotten and manifest.forgotten[name].url == source.url:
            return name
    return source.name
