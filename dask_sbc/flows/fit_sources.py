"""Comparing the sources of a fit with the items of its reference: which are new, which have moved, and which differ."""

import logging
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import pairwise

from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import ProbedSource, check_unchanged
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.media.source import Source, holds_content, source_digests
from dask_sbc.store.contents import Contents, ReferenceState
from dask_sbc.store.failures import has_gone
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.writer import Writer

logger = logging.getLogger(__name__)
_SAME_SECONDS = 1.5  # names give times in whole seconds


def sources_to_learn(
    old: Contents, scored: Iterable[ResultRow]
) -> tuple[list[Source], dict[str, datetime | None], list[Source]]:
    """The scored sources that the reference lacks, their start times, and those that it holds, under its own names."""
    sources, held, times = [], [], {}
    for row in scored:
        source, number = row.item.source, old.number_of(row.item)
        if number is not None:
            held.append(replace(source, name=old.items[number].name))
        elif not attempt(check_unchanged, row.item):  # it may have been deleted or overwritten since it was scored
            sources.append(source := old.with_free_name(source, row.item.digest))
            times[source.name] = row.start_time
    return sources, times, held


def sources_to_append(
    sources: Sequence[Source], old: Contents, options: FitOptions, writer: Writer[ReferenceManifest]
) -> tuple[list[Source], list[Source]]:
    """Those that the reference lacks, and those that it holds under other names, with those names.

    Raises if the options or a name conflict with it.
    """
    if conflicts := options.conflicts(old.settings, writer.manifest.caps):
        raise SbcError(f"{writer.folder}: was not fitted with this {conflicts[0]}; leave the option out to append")
    held = old.named(source.name for source in sources)
    for source in sources:
        is_held = source.name not in held or attempt(holds_content, source, held[source.name].content)
        if isinstance(is_held, SbcError):
            logger.warning("%s; the reference keeps it as it was", is_held)
        elif not is_held and old.starts_of(source):  # it has grown
            del held[source.name]
        elif not is_held:
            raise SbcError(
                f"{source.url}: its name {source.name} is taken in {writer.folder} by other content; "
                "rename it, or tell them apart with --root"
            )
    if held and old.settings.is_observed:
        advice = "to make a change normal at once, append footage that --learn has not taken yet"
        logger.info("%s: skips %s that it holds already; %s", writer.folder, counted(len(held), "source"), advice)
    return _without_copies([source for source in sources if source.name not in held], old)


def _without_copies(sources: Sequence[Source], old: Contents) -> tuple[list[Source], list[Source]]:
    kept, copies = [], []
    for source in sources:
        digests = attempt(source_digests, source)  # a source that cannot be read stays, and its probe will say why
        if not isinstance(digests, SbcError):
            twins = (old.items[number] for number, _ in old.digests.among(digests).values())
            if twin := next((item for item in twins if holds_content(source, item.content, digests)), None):
                logger.info("%s: is skipped, since the reference holds it as %s", source.url, twin.name)
                copies.append(replace(source, name=twin.name))
                continue
            source = old.with_free_name(source, digests[0])
        kept.append(source)
    return kept, copies


def is_of_recorder(sources: Sequence[Source], is_camera: bool) -> bool:
    """Whether any pictures among these are thumbnails of the videos, and cannot be what the user means to fit."""
    videos = [posixpath.dirname(one.url) for one in sources if one.kind == "video"]
    are_beside = {posixpath.dirname(one.url) for one in sources} == set(videos) and 2 * len(videos) >= len(sources)
    return len(videos) > 1 and (is_camera or are_beside)


def check_one_stream(probed: Sequence[ProbedSource]) -> None:
    """Refuse two videos of the same seconds in two sizes. Each would explain the other when that is held out."""
    dated = sorted(
        (probe.start_time.timestamp(), float(probe.times[-1]), probe.size, source.url)
        for source, probe, *_ in probed
        if probe.start_time and probe.times is not None
    )
    for one, other in pairwise(dated):
        if one[2] != other[2] and max(other[0] - one[0], abs(other[1] - one[1])) <= min(_SAME_SECONDS, one[1] / 2):
            raise SbcError(
                f"{one[3]} and {other[3]}: show the same seconds in two sizes, as a main and a sub-stream do; "
                "give each stream or camera a folder of its own, or choose one with a glob"
            )


def follow_moves(state: ReferenceState, old: Contents, sources: Sequence[Source]) -> Contents:
    """Store the new place of each item whose file has gone, and is given again under the same name."""
    held = old.named(source.name for source in sources)
    pairs = ((one, held[one.name].content) for one in sources if one.name in held)
    gone = ((one, was) for one, was in pairs if one.url != was.url and has_gone(was.url))
    if moved := [one for one, was in gone if attempt(holds_content, one, was) is True]:
        state.write(old := old.relocated(moved))
    return old


def difference_from(
    sources: Sequence[Source], old: Contents, options: FitOptions, manifest: ReferenceManifest
) -> str | None:
    """Why this call is not the one that made the reference, if it is not. What was learned since may be left out."""
    named = {source.name for source in sources}
    held = {one.item.name: one.item for one in old.members.values() if not one.day or one.item.name in named}
    omitted = {*manifest.failed, *manifest.unsettled} - held.keys()
    given = {source.name: source for source in sources if source.name not in omitted}
    if given.keys() != held.keys() or not all(holds_content(given[name], held[name].content) for name in held):
        return "is a reference of other items; add to it with --append, or replace it with --overwrite"
    same_hints = all(given[name].hints == held[name].source.hints for name in held)
    if (
        not same_hints
        or options.max_size not in (None, manifest.max_size)
        or options.name_time not in (None, manifest.name_time)
        or not options.would_give(old.settings, manifest.caps)
    ):
        return "was fitted with other settings; replace it with --overwrite"
    return None
