"""`score`: compose queries from a reference, and write what explains them and what is left over."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, Unpack, get_args, overload

from msgspec import structs

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.run import Run
from dask_sbc.config import setting
from dask_sbc.engine.options import FitOptions, check_rate, check_size
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.cameras import Cameras, camera_mask, find_cameras, for_each_camera
from dask_sbc.flows.fit import learn_from, refresh
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.messages import Message
from dask_sbc.flows.notify import send_waiting
from dask_sbc.flows.receivers import receivers_of
from dask_sbc.flows.references import check_options, fitted_reference
from dask_sbc.flows.rules import read_rules, with_resolutions
from dask_sbc.flows.scoring.providers import FromItself, FromReference, ReferenceProvider, StoredShapePrior
from dask_sbc.flows.scoring.update import UpdateOptions, update
from dask_sbc.media.source import Location, absolute_url
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.reference import Reference
from dask_sbc.store.results import Results
from dask_sbc.store.results_manifest import Keep, RememberedOptions, ResultsManifest
from dask_sbc.store.rules import Rules
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
_FIT_OPTIONS, _FILE_OPTIONS = {"size", "fps", "mirror", "ignore"}, {"rules", "shape_prior", "ignore"}


@overload
def score(
    sources: Sources, reference: Location | None, output: Location, *, per_folder: Literal[True], **options: Any
) -> Cameras[Results]: ...
@overload
def score(
    sources: Sources,
    reference: Reference | Sources | None,
    output: Location,
    *,
    per_folder: Literal[False] = False,
    **options: Any,
) -> Results: ...
def score(  # type: ignore[misc]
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
    only_new: bool = False,
    learn: bool = False,
    name_time: str | None = None,
    time_zone: str | None = None,
    rules: Location | None = None,
    notify: str | Iterable[str] | None = None,
    keep: Keep | None = None,
    reset: bool = False,
    per_folder: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Results | Cameras[Results]:
    """Compose each source from the reference.

    Run again, it does only the items that are new, changed, failed, or scored against something else. A file
    that was moved or renamed keeps its result and its events. The output remembers `threshold`, `false_alarm_rate`,
    `shape_prior`, `rules`, `name_time`, `time_zone`, `keep` and the options of a fit, and each item how it was read, so
    later runs may omit them.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    reference
        A fitted reference or its path. Any other source is fitted first. With None, each part of an item is
        composed from the rest of that item.
    output
        The results to make or extend.
    shape_prior
        A model from `dask-sbc shapes fit`, under which the code lengths of the regions' shapes are computed.
    false_alarm_rate
        The share of normal images or minutes that may be flagged, if not the reference's. Changing it composes
        nothing again.
    threshold
        The score above which items are flagged, in place of the one that a false-alarm rate gives.
    again
        Discard these sources' results and score them anew, for instance after a file of theirs was lost, or after
        `forget`.
    mirror, size, fps, ignore
        As in `fit`, for a reference that is not fitted yet, or is None.
    only_new
        Leave alone the items that were scored against an earlier state of the reference, or against another, unless
        an acceptance that applied to them has been undone.
    learn
        Afterwards add the sources to the reference, which must be a fitted one of video. What recurs on several days
        becomes normal, and what is no longer seen fades. It implies `only_new`.
    name_time, time_zone
        A pattern for the start time in the items' names, such as "%Y%m%d-%H%M%S", and the zone of that clock, such
        as "UTC" or "Europe/Berlin". By default those of the reference's fit, or else times come from the files'
        metadata. Messages and rules use the zone too.
    rules
        A TOML file that says where and when events are muted, have other limits, or are raised by any movement.
    notify
        One address or several, to which each event is sent at least once: as JSON to an http(s) URL, and as a sentence
        with a picture to any address of Apprise. What cannot be delivered is logged as an error, and goes out with the
        next run.
    keep
        With "events", maps and regions are stored only around events, and scores and bounds for everything. With
        "all", items that lack some are scored again. By default as in the last run into `output`, or else "all".
    reset
        Drop the options that the output remembers, other than `keep`.
    per_folder
        Take each folder in the folder `sources` as a camera, with the reference `reference`/CAMERA and the results
        `output`/CAMERA. A camera that fails is logged as an error, and the others are done.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    results
        A mapping from item name to result, with `summary`, `events`, `failed`, `undelivered` and `url`.
        With `per_folder`, a dict of these by camera, whose `failed` gives the cause for each camera that is not in it.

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
    scorer = Scorer(
        *(Reading(**reading), shape_prior, false_alarm_rate, threshold, again, mirror, size, fps, ignore, only_new),
        *(learn, name_time, time_zone, rules, notify, keep, reset),
    )
    if reference is None and false_alarm_rate is not None:
        raise SbcError("--false-alarm-rate needs a reference of normal material; with --self, give --threshold")
    top = Folder.at(output)

    def score_into(
        folder: Folder, sources: Sources, reference: Reference | Sources | None, camera: str = ""
    ) -> Results:
        learner = _learner(reference, camera) if learn else None
        if isinstance(inputs := attempt(find_inputs, sources, scorer.reading, folder), SbcError):
            send_waiting(folder, scorer.receivers)  # a camera that has died must not keep back its last alarms
            raise inputs
        with sharing_a_cluster():
            # By its URL, since a `Reference` object keeps the state from before the last learning.
            manifest = scorer.score(folder, inputs, learner.url if learner else reference, camera)
            if learner:
                learn_from(learner, manifest, filter(None, map(manifest.row_of, inputs.sources)))
        return Results(folder.url)

    if not per_folder:
        return score_into(top, sources, reference)
    references = references_in(reference)
    cameras = attempt(find_cameras, sources, scorer.reading.root, top, *filter(None, [references]))
    for name in top.names() if scorer.receivers else ():
        if isinstance(cameras, SbcError) or name not in cameras:
            attempt(send_waiting, top / name, scorer.receivers)  # a damaged store must not stop the other cameras
    if isinstance(cameras, SbcError):
        raise cameras
    scorer.cameras = list(cameras)
    return for_each_camera(
        cameras,
        lambda name: score_into(top / name, cameras[name].url, references.child(name) if references else None, name),
    )


@dataclass
class Scorer:
    """The checked options of `score`, for any number of outputs. `cameras` has the names that rules may refer to."""

    reading: Reading
    shape_prior: Location | None = None
    false_alarm_rate: float | None = None
    threshold: float | None = None
    again: bool = False
    mirror: bool = False
    size: int | None = None
    fps: float | None = None
    ignore: Location | None = None
    only_new: bool = False
    learn: bool = False
    name_time: str | None = None
    time_zone: str | None = None
    rules: Location | None = None
    notify: str | Iterable[str] | None = None
    keep: Keep | None = None
    reset: bool = False
    cameras: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_rate(rate := self.false_alarm_rate)
        if self.threshold is not None and not (isinstance(self.threshold, Real) and 0 < self.threshold < math.inf):
            raise SbcError(f"--threshold must be a number above 0, not {self.threshold}")
        if None not in (self.threshold, rate):
            raise SbcError("--threshold sets the threshold and --false-alarm-rate derives it; choose one")
        if self.keep not in (None, *get_args(Keep)):
            raise SbcError(f"--keep must be all or events, not {self.keep!r}")
        if self.again and (self.only_new or self.learn):
            raise SbcError("--again scores everything anew, and --only-new and --learn nothing; choose one")
        NameTime.of(self.name_time, self.time_zone or "UTC")  # a wrong one is the call's mistake, and no camera's
        self.receivers = receivers_of(self.notify)
        self._asked = RememberedOptions(
            threshold=self.threshold and float(self.threshold),
            false_alarm_rate=rate and float(rate),
            shape_prior=_url(self.shape_prior),
            size=None if self.size is None else check_size(self.size),
            fps=None if self.fps is None else float(setting("fps", self.fps)),
            mirror=bool(self.mirror) or None,
            rules=_url(self.rules),
            name_time=self.name_time,
            time_zone=self.time_zone,
        )

    def score(
        self,
        folder: Folder,
        inputs: Inputs,
        reference: Reference | Sources | None,
        camera: str = "",
        within: Run | None = None,
        notices: Sequence[Message] = (),
    ) -> ResultsManifest:
        """Bring one output up to date, and return its manifest.

        Under `watch` this is one round `within` a run, and also sends that run's `notices` to the receivers.
        """
        given = structs.replace(self._asked, ignore=_url(camera_mask(camera, self.ignore) if camera else self.ignore))
        is_later = bool(within and within.metrics.rounds)
        fitted = fitted_reference(reference)
        fit_pattern, fit_zone = (fitted and fitted.manifest.name_time) or (None, None)
        unused = _FIT_OPTIONS if fitted else {"false_alarm_rate"} if reference is None else set()
        chosen = given if self.reset else _with_remembered(given, folder, unused, is_later)
        options = FitOptions.of(chosen.size, chosen.fps, bool(chosen.mirror), chosen.ignore)
        prior = StoredShapePrior.of(chosen)
        zone = chosen.time_zone or fit_zone
        pattern = NameTime.of(chosen.name_time or fit_pattern, zone)
        to_fit = None
        if fitted:
            check_options(fitted, options)
        elif camera and reference is not None and not Folder.at(str(reference)).exists():
            advice = f"fit it, or if the camera was renamed, rename its folder there and in {folder.parent}"
            raise SbcError(f"{reference}: no such file or folder; {advice}")
        elif reference is not None:
            to_fit = find_inputs(reference, replace(self.reading, root=None), folder / "reference")
        rules = self._read_rules(chosen.rules, zone, folder, is_later)
        with writing(folder, ResultsManifest(), is_brief=bool(within)) as writer, sharing_a_cluster():
            manifest = writer.manifest
            skipped = manifest.recognise(inputs.sources, folder, self.again)
            provider: ReferenceProvider = FromItself(folder, options, chosen.threshold, prior)
            if to_fit:
                fitted = refresh(folder / "reference", to_fit, options, self.reset)
            if fitted:
                if fitted.contents.settings.temporal:
                    inputs.drop_thumbnails(folder)
                if chosen.threshold is None and not is_later:
                    fitted.warn_if_too_small(chosen.false_alarm_rate)
                provider = FromReference(folder, fitted, chosen, prior)
            last, manifest.options = manifest.options, chosen
            is_chosen = bool(chosen.threshold or last.threshold) or last.false_alarm_rate != chosen.false_alarm_rate
            manifest.keep = self.keep or manifest.keep
            manifest.reference_zone = fit_zone
            manifest.is_learned |= self.learn
            manifest.camera = camera or manifest.camera
            if provider.threshold is None and (manifest.keep == "events" or chosen.rules):
                needy = "--rules" if chosen.rules else "--keep events"
                raise SbcError(f"{folder}: {needy} needs a threshold; give --threshold, or leave it out")
            if rules is not None:
                _set_rules(writer, rules, inputs, self.again)
            how = UpdateOptions(
                again=self.again,
                only_new=self.only_new or self.learn,
                reset=self.reset,
                name_time=pattern,
                receivers=self.receivers,
                within=within,
                notices=notices,
                is_threshold_chosen=is_chosen,
            )
            update(writer, inputs, skipped, provider, how)
        return manifest

    def _read_rules(self, url: str | None, zone: str | None, output: Folder, is_later: bool) -> Rules | None:
        """None if a later round finds the file invalid, since a slip in editing must not stop the cameras."""
        if not url:
            return Rules()
        try:
            return read_rules(Folder(url), zone, self.cameras, output.parent)
        except SbcError as error:
            if not is_later:
                raise
            logger.warning("%s; the rules stay as they were", error)
            return None


def _set_rules(writer: Writer[ResultsManifest], rules: Rules, inputs: Inputs, again: bool) -> None:
    """Store those of the rules that apply to this output's camera."""
    manifest = writer.manifest
    if not manifest.camera and (named := [rule.name for rule in rules.rules if rule.camera]):
        raise SbcError(f"the rule {named[0]!r} names a camera, and only the cameras of --per-folder have names")
    rules = with_resolutions(rules.of_camera(manifest.camera), manifest.rules, inputs)
    if rules != manifest.rules and not again and any(status.kept_above for status in manifest.status_counts()):
        logger.warning("%s: only events were kept, so new rules find others only by `score --again`", writer.folder)
    manifest.set_rules(rules)


def references_in(reference: object) -> Folder | None:
    """The folder that holds a reference for each camera."""
    if not isinstance(reference, str | os.PathLike | None):
        raise SbcError("--per-folder needs the path of a folder that holds a reference for each camera")
    references = None if reference is None else Folder.at(reference)
    if references is not None and not references.exists():
        raise SbcError(f"{references}: no such file or folder")
    return references


def learning_reference(reference: Reference | Sources | None) -> Folder:
    if (fitted := fitted_reference(reference)) is None:
        named = f"{os.fspath(reference)}: is no fitted reference. " if isinstance(reference, str | os.PathLike) else ""
        raise SbcError(f"{named}--learn needs a reference of video from `fit`, or with --per-folder a folder of them")
    if not fitted.contents.settings.is_observed:
        raise SbcError("--learn needs a reference of video from `fit`; for one of format 1, fit with --overwrite")
    return fitted.state.folder


def _learner(reference: Reference | Sources | None, camera: str) -> Folder | None:
    """The reference to learn into. Among several cameras, one that cannot learn is only scored."""
    try:
        return learning_reference(reference)
    except SbcError as error:
        if not camera:
            raise
        if Folder.at(str(reference)).exists():  # without any reference, the camera fails and says so
            logger.warning("camera %s is scored, and not learned: %s", camera, error)
        return None


def _with_remembered(given: RememberedOptions, folder: Folder, unused: set[str], is_quiet: bool) -> RememberedOptions:
    """Fill in the options that were not given from those of the output's last run, other than the `unused` ones."""
    if kind_of(folder) != ResultsManifest.KIND:
        return given
    if given.threshold or given.false_alarm_rate:
        unused = unused | {"threshold", "false_alarm_rate"}
    stored = structs.asdict(read_manifest(folder, ResultsManifest).options)
    missing = (name for name in stored if getattr(given, name) is None and name not in unused)
    inherited = {name: stored[name] for name in missing if stored[name] is not None}
    if inherited and not is_quiet:
        words = (f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in inherited.items())
        logger.info("%s: keeps %s from an earlier run; --reset drops that", folder, " ".join(words))
        for name in inherited.keys() & _FILE_OPTIONS:
            if not Folder(url := inherited[name]).exists():
                raise SbcError(f"{url}: has gone; give --{name.replace('_', '-')} again, or drop it with --reset")
    return structs.replace(given, **inherited)


def _url(location: Location | None) -> str | None:
    return None if location is None else absolute_url(location)
