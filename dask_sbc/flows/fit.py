"""`fit`: describe and index normal material, so that queries can be composed from it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median_high
from typing import Any

from dask_sbc.cluster.run import Run, running
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.flows.checks import check_size, nothing_usable
from dask_sbc.flows.footage import Footage, probe_all
from dask_sbc.flows.inputs import Location, Reading, Sources, find_inputs
from dask_sbc.flows.layout import Layout
from dask_sbc.flows.sharding import Unreadable, build_shards, learn
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import Contents, Reference, ReferenceManifest, State
from dask_sbc.store.writer import writing


@dataclass(frozen=True)
class Wishes:
    """The settings that were asked for. None leaves one open."""

    size: int | None = None
    fps: float | None = None
    mirror: bool = False

    def __post_init__(self) -> None:
        check_size(setting("size", self.size))
        if not 0 < setting("fps", self.fps) < float("inf"):
            raise SbcError(f"--fps must be above 0, not {self.fps}")

    def settings_for(self, footage: Sequence[Footage]) -> Settings:
        """The scale and rate of the median item, within the caps."""
        clips = [f for f in footage if f.probe.frames > 1]
        stills = [f for f in footage if not f.probe.is_clip]
        if clips and stills:
            raise SbcError(
                f"{stills[0].source.name} is an image and {clips[0].source.name} a clip, and a reference holds one "
                "kind; choose with a glob such as '*.mp4', or read folders of images as clips with --frames"
            )
        side = min(setting("size", self.size), median_high(min(f.probe.size) for f in footage))
        cap = float(setting("fps", self.fps))
        rates = [frame_rate(f.probe.times) for f in footage if f.probe.times is not None]
        depth, height, width = setting("block")
        fps = min(cap, median_high(rates or [cap]))
        return Settings(not stills, int(side), fps, bool(self.mirror), (depth, height, width))


def fit(
    sources: Sources,
    output: Location,
    *,
    mirror: bool = False,
    size: int | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> Reference:
    """Fit a reference to normal videos, or to normal images.

    Run again with the same sources and settings, it does only what an interrupted fit left undone.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    output
        The reference to write.
    mirror
        Let pieces come from the items' left-right mirror images too.
    size
        The cap on the shorter side in pixels. Queries are brought to the reference's scale.
    fps
        The cap on frames a second. Queries are brought to the reference's rate.
    overwrite
        Replace a reference that was fitted to other sources or settings.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.
    """
    folder, wishes = Folder.at(output), Wishes(size, fps, mirror)
    inputs = find_inputs(sources, Reading(**reading), folder)
    with writing(folder, ReferenceManifest()) as writer, running("fit") as run:
        manifest = writer.manifest
        inputs.stage()
        failed: dict[str, str] = {}
        footage = probe_usable(run, inputs.sources, failed)
        if manifest.state is not None and not overwrite:
            old = State(folder, manifest.state).read()
            _check_same(old, [f for f in footage if f.source.name not in manifest.failed], wishes, folder)
        contents = fit_contents(run, folder, footage, wishes, failed)
        State(folder, contents.key).write(contents)
        run.figures.items_done = len(contents.items)
        run.figures.frames = sum(item.frames for item in contents.items)
        manifest.state, manifest.failed = contents.key, failed
        writer.commit()
    return Reference(folder.url)


def open_or_fit(reference: Reference | Sources, how: Reading, folder: Folder) -> Callable[[], Reference]:
    """Check a reference now, and give it when called. Sources are fitted into `folder` at that point."""
    if isinstance(reference, Reference):
        return lambda: reference
    if isinstance(reference, str | os.PathLike) and kind_of(Folder.at(reference)) not in (None, "corpus"):
        opened = Reference(reference)
        return lambda: opened
    how = replace(how, root=None)  # the root names the queries
    find_inputs(reference, how, folder)
    return lambda: fit(reference, folder.url, overwrite=True, **vars(how))


def probe_usable(run: Run, sources: Sequence[Source], failed: dict[str, str]) -> list[Footage]:
    """The sources that can be opened, by name. The causes of the others go into `failed`."""
    run.begin("Reading headers", len(sources))
    usable = []
    for source, footage in probe_all(run, sources):
        if isinstance(footage, SbcError):
            failed[source.name] = str(footage)
        else:
            usable.append(footage)
        run.advance()
    nothing_usable(sources, failed)
    for cause in failed.values():
        run.fail(cause)
    return sorted(usable, key=lambda footage: footage.source.name)


def fit_contents(
    run: Run, folder: Folder, footage: Sequence[Footage], wishes: Wishes, failed: dict[str, str]
) -> Contents:
    """Write a model and shards into `folder`. An item that fails on the way is left out, as if never given."""
    sources = [f.source for f in footage]
    while True:
        usable = [f for f in footage if f.source.name not in failed]
        settings = wishes.settings_for(usable)
        try:
            layouts = _lay_out(usable, settings)
            model = learn(run, folder, layouts)
            shards = build_shards(run, folder, model, layouts, 0)
            return Contents(settings, model, [f.item(settings.fps) for f in usable], shards)
        except Unreadable as unreadable:
            failed.update(unreadable.causes)
            nothing_usable(sources, failed)
            for cause in unreadable.causes.values():
                run.fail(cause)


def _lay_out(footage: Sequence[Footage], settings: Settings) -> list[Layout]:
    layouts, causes = [], {}
    for one in footage:
        try:
            layouts.append(Layout(one, settings))
        except SbcError as error:
            causes[one.source.name] = str(error)
    if causes:
        raise Unreadable(causes)
    return layouts


def _check_same(old: Contents, footage: Sequence[Footage], wishes: Wishes, folder: Folder) -> None:
    held = {item.name: item.digest for item in old.items}
    if not footage or held != {f.source.name: f.digest for f in footage}:
        raise SbcError(f"{folder}: is a reference of other items; replace it with --overwrite")
    if wishes.settings_for(footage) != old.settings:
        raise SbcError(f"{folder}: was fitted with other settings; replace it with --overwrite")
