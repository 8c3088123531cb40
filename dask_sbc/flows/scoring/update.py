"""Bringing one results store up to date: composing what is not current, finding events, and notifying."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dask_sbc.batching import up_to
from dask_sbc.cluster.run import Run
from dask_sbc.cluster.runner import AllFailed, Job, run_job
from dask_sbc.cluster.tasks import Work
from dask_sbc.engine.executor import Call
from dask_sbc.engine.sources import check_unchanged
from dask_sbc.errors import SbcError, attempt, counted, listed
from dask_sbc.flows.inputs import Inputs
from dask_sbc.flows.messages import Message
from dask_sbc.flows.notify import address_to, announce, send_events
from dask_sbc.flows.receivers import Receiver
from dask_sbc.flows.rules import warn_if_idle
from dask_sbc.flows.scoring.composing import compose_sources, result_key
from dask_sbc.flows.scoring.providers import FromReference, ReferenceProvider, StoredShapePrior
from dask_sbc.media.source import Source
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.continuations import join_events
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.parts import PARTS
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.result_rows import ResultRow, RowStatus, Scoring, with_files
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results_manifest import OWN_REFERENCES, ResultsManifest
from dask_sbc.store.rules import Rules
from dask_sbc.store.writer import Writer

logger = logging.getLogger(__name__)
_TASK_STEPS = 64


class UpdateOptions(NamedTuple):
    """The options that say which items are scored again, how they are dated, and where their events are sent."""

    again: bool = False
    only_new: bool = False
    reset: bool = False
    name_time: NameTime | None = None
    receivers: Sequence[Receiver] = ()
    within: Run | None = None
    notices: Sequence[Message] = ()
    is_threshold_chosen: bool = False


def score_after_undo(writer: Writer[ResultsManifest], reference: FittedReference) -> None:
    """Score again the items that were scored under an acceptance which the reference no longer holds."""
    options = writer.manifest.options
    provider = FromReference(writer.folder, reference, options, StoredShapePrior.of(options))
    if outdated := _outdated_by_undo(writer, provider):
        rows = writer.manifest.scored_with(lambda status: status.scoring in outdated)
        if learned := sorted(row.item.name for row in rows if provider.holds(row.item)):
            logger.warning("the footage of %s has been learned, so what recurred may stay normal", listed(learned))
        update(writer, Inputs(), set(), provider, UpdateOptions(only_new=True))


def update(
    writer: Writer[ResultsManifest],
    inputs: Inputs,
    skipped: set[str],
    provider: ReferenceProvider,
    options: UpdateOptions,
) -> None:
    """Compose the sources that are not current, find events and notify. The tables are written however that ends."""
    manifest, scoring = writer.manifest, provider.scoring
    used = {key: manifest.scorings[key].following(scoring, writer.folder) for key in manifest.used_scorings()}
    manifest.scorings = used | {provider.key: scoring}
    if not (options.within and options.within.metrics.rounds):
        _warn_of_another_reference(writer, provider)
    if not options.reset:
        inputs.sources = [
            one.read_like(row.item.source) if (row := manifest.scored.get(one.name)) else one for one in inputs.sources
        ]
    outdated = _outdated_by_undo(writer, provider)
    inputs.sources += _unlisted_sources(writer, outdated, inputs)
    if options.again:  # a result stays until a new one replaces it
        _remove_parts(writer, inputs.sources, provider)

    def is_current(source: Source) -> bool:
        if source.name in skipped:
            return True
        if options.again or (row := manifest.row_of(source)) is None:
            return False
        # What has recurred since an item was learned would be normal now, and its events are to stay.
        if row.scoring not in outdated and (options.only_new or (manifest.is_learned and provider.holds(row.item))):
            return True
        return row.scoring == provider.key and row.tag.serves(provider.threshold if manifest.keep == "events" else None)

    settings: dict[str, object] = {"reference": scoring.reference, "shape_prior": scoring.shape_prior}
    settings |= {"scoring": provider.key, "threshold": provider.threshold}
    sees = [scoring.reference] if scoring.reference else []
    family = _family(manifest, scoring, options.is_threshold_chosen)
    try:
        _set_threshold(writer, provider, family)
        with run_job(
            "score", inputs, writer, is_current=is_current, settings=settings, sees=sees, within=options.within
        ) as job:
            if options.receivers:
                address_to(manifest, options.receivers)
            if job.sources:
                if not options.again:  # or scoring a grown file would keep the events that new rules have dropped
                    add_events(job, writer, announcing=False, among=[source.name for source in job.sources])
                compose_sources(job, writer, provider, options.name_time)
            if options.name_time:
                _set_start_times(manifest, inputs.sources, options.name_time)
            add_events(job, writer, announcing=bool(options.receivers))
            join_events(manifest)
            if options.receivers:
                send_events(job, writer, options.receivers, options.notices)
    except AllFailed:  # the call is at fault, so the results of unchanged sources are not marked as failed
        for source in filter(manifest.row_of, inputs.sources):
            manifest.forget_failure(source.name)
        raise
    finally:
        writer.commit()
        write_tables(writer.folder, manifest)
    writer.folder.remove(OWN_REFERENCES)
    _remove_parts(writer, (source for source in inputs.sources if source.name not in manifest.failed), provider)
    _warn_of_higher_thresholds(writer, provider, family)


def _outdated_by_undo(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> set[str]:
    """The keys of the scorings in use that depend on an acceptance which has been undone."""
    manifest, ours = writer.manifest, provider.scoring
    others = {key: manifest.scorings[key] for key in manifest.used_scorings() - {provider.key}}
    hiding = (key for key, other in others.items() if set(other.accepted or ()).difference(ours.accepted or ()))
    return {key for key in hiding if others[key].is_related(ours, writer.folder)}


def _unlisted_sources(writer: Writer[ResultsManifest], scorings: set[str], inputs: Inputs) -> list[Source]:
    """The sources of these scorings' items that the run does not name. Warns of those that have gone or changed."""
    named = {source.name for source in (*inputs.sources, *inputs.unsettled)}
    rows = writer.manifest.scored_with(lambda status: status.scoring in scorings)
    items = {row.item.name: row.item for row in rows if row.item.name not in named}
    if lost := sorted(name for name, item in items.items() if attempt(check_unchanged, item)):
        logger.warning(
            "%s: an acceptance that was undone may still hide events in %s, whose sources have gone or changed: %s",
            *(writer.folder, counted(len(lost), "item"), listed(lost)),
        )
    return [items[name].source for name in sorted(items.keys() - lost)]


def _family(manifest: ResultsManifest, ours: Scoring, is_chosen: bool) -> set[str]:
    """The keys of the scorings that share our threshold. One that the user chose also holds from before learning."""
    return {
        key
        for key, other in manifest.scorings.items()
        if other.family == ours.family
        or (is_chosen and other.reference == ours.reference and other.has_model(ours.model))
    }


def _set_threshold(writer: Writer[ResultsManifest], provider: ReferenceProvider, family: set[str]) -> None:
    """Give the items of this family of scorings its threshold, or the higher one for which their maps were kept."""
    manifest = writer.manifest

    def possible(status: RowStatus) -> float | None:
        return provider.threshold if status.serves(provider.threshold) else status.kept_above

    for row in manifest.scored_with(lambda status: status.scoring in family and status.threshold != possible(status)):
        manifest.enter(replace(row, threshold=possible(row.tag), events=None))
        writer.commit_if_due()


def add_events(job: Job, writer: Writer[ResultsManifest], announcing: bool, among: Iterable[str] | None = None) -> None:
    """Find the events of every flagged item that lacks them, and with `announcing` put them into the outbox."""
    waiting = list(writer.manifest.scored_with(lambda status: status.awaits_events))
    if among is not None:
        names = set(among)
        waiting = [row for row in waiting if row.item.name in names and row.item.name in writer.manifest.histories]
    if not waiting:
        return
    run, rules = job.run, writer.manifest.rules
    for scored, files in with_files(writer.folder, waiting if rules.rules else ()):
        warn_if_idle(rules, scored, files.settings, run.warnings)
    for scored, events in run.map(
        "Finding events",
        Work(lambda batch: Call("events", _events, writer.folder, rules, batch)),
        waiting,
        batches=up_to(_TASK_STEPS, lambda scored: scored.grid[0]),
        on_error=lambda scored, error: run.fail(f"{scored.item.name}: {error}; score it with --again"),
    ):
        writer.manifest.set_events(scored.item.name, events)
        if writer.manifest.scored[scored.item.name].flagged:
            run.flag(scored.item.name, scored.score)
        # In the same commit as the events, so that a kill loses no notification. Those with a time are joined first.
        if announcing and not scored.start_time:
            announce(writer.manifest, [scored.item.name])
        writer.commit_if_due()


def _events(results: Folder, rules: Rules, batch: Sequence[ResultRow]) -> list[list[Event] | SbcError]:
    # One item's damaged map must not stop every later run.
    return [attempt(row.find_events, files, rules) for row, files in with_files(results, batch)]


def _set_start_times(manifest: ResultsManifest, sources: Iterable[Source], pattern: NameTime) -> None:
    """Take start times from the items' names. They override the metadata, which often has the time of closing."""
    for name, time in pattern.read_all(source for source in sources if source.name in manifest.scored).items():
        if time != manifest.scored[name].start_time:
            manifest.set_start_time(name, time)


def _remove_parts(writer: Writer[ResultsManifest], sources: Iterable[Source], provider: ReferenceProvider) -> None:
    if present := set((writer.folder / PARTS).names()):
        for key in present.intersection(result_key(source, provider.key) for source in sources):
            writer.folder.remove(f"{PARTS}/{key}")


def _warn_of_higher_thresholds(writer: Writer[ResultsManifest], provider: ReferenceProvider, family: set[str]) -> None:
    counts = writer.manifest.status_counts().items()
    if left := sum(n for s, n in counts if s.scoring in family and s.threshold != provider.threshold):
        logger.warning(
            "%s: a higher threshold stays for %s, of which only the events were kept; to lower it, score their sources "
            "with --again",
            *(writer.folder, counted(left, "item")),
        )


def _warn_of_another_reference(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
    """Warn of items that were scored against a reference with both another URL and another model."""
    manifest, ours, model = writer.manifest, provider.scoring.reference, provider.scoring.model
    others: Counter[str] = Counter()
    for status, count in manifest.status_counts().items():
        scoring = manifest.scorings[status.scoring]
        is_ours = status.scoring == provider.key or (model and scoring.model == model)
        if not is_ours and ours not in (scoring.reference, scoring.reference_of(writer.folder)):
            others[scoring.reference or "themselves"] += count
    if others:
        logger.warning(
            "%s: holds %s scored against %s, and this run scores against %s; give each camera results of its own",
            *(writer.folder, counted(others.total(), "item"), min(others), ours or "the items themselves"),
        )
