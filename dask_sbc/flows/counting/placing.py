"""Placing the figures in spans of frames, one task and one file for each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.counting.census import FRAME
from dask_sbc.counting.detections import DETECTION, detect
from dask_sbc.engine.sources import Fail, FrameSelection
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.counting.periods import ASSUMED_FPS, Footage, Period, read, scene_key, selections
from dask_sbc.flows.inputs.stability import changed_while_read
from dask_sbc.flows.reference.worker_cache import remembered
from dask_sbc.media.source import Source
from dask_sbc.shapes.stamps import Stamps, stamps_of
from dask_sbc.store.counting_model import CountingModel, CountingModelManifest
from dask_sbc.store.counts import MODEL, Placed, work_folder
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of

SPAN_FRAMES = 400  # that are looked at


class _Span(NamedTuple):
    """Consecutive FRAMEs, of which `chosen` holds one in each `stride`."""

    name: str
    file: Folder
    period: Period
    frames: np.ndarray
    stride: int
    chosen: list[FrameSelection]


def placed_key(source: Source, size: tuple[int, int], model: CountingModelManifest | None) -> str:
    return key_of("placed", scene_key(source, size), model and model.key)


def place_all(
    run: Run, folder: Folder, batch: Sequence[Footage], model: CountingModelManifest | None, fail: Fail
) -> list[Placed]:
    """Place the figures of the folder's model, or none without one, in the spans that no earlier run has done."""
    placed = {footage.probed.source.name: _placed(footage, model) for footage in batch}

    def spans() -> Iterator[_Span]:
        for footage, one in list(zip(batch, placed.values(), strict=True)):
            work, timeline = work_folder(folder, one.key), footage.probed.timeline(ASSUMED_FPS)
            done = set(work.names())
            for number, (period, frames) in enumerate(_cut(footage)):
                if f"{number}.npz" in done:
                    run.advance()
                elif one.item.name in placed:
                    table = np.ones(len(frames), FRAME)
                    table["frame"] = frames
                    table["start"], table["end"] = timeline.seconds(table["frame"], table["frame"])
                    chosen = selections(footage, frames[:: one.stride])
                    yield _Span(one.item.name, work / f"{number}.npz", period, table, one.stride, chosen)

    def drop(span: _Span, error: SbcError) -> None:
        if not changed_while_read(source := placed.pop(span.name).item.source):
            fail(source, error)

    run.begin("Placing figures", sum(one.spans for one in placed.values()))
    for span, _ in map_items(
        run.client,
        each("place", _place, folder / MODEL, model and model.key),
        spans(),
        blame=lambda span: span.chosen[0].source.url,
        on_error=drop,
        wanted=lambda span: span.name in placed,
    ):
        run.metrics.frames += len(span.frames)
        run.advance()
    return [one for one in placed.values() if not changed_while_read(one.item.source)]


def _placed(footage: Footage, model: CountingModelManifest | None) -> Placed:
    source, size = footage.probed.source, footage.size
    keys = scene_key(source, size), placed_key(source, size, model)
    return Placed(footage.probed.item(ASSUMED_FPS), *keys, size, footage.stride, len(_cut(footage)))


def _cut(footage: Footage) -> list[tuple[Period, range]]:
    length = SPAN_FRAMES * footage.stride
    return [(one, one.frames[at : at + length]) for one in footage.periods for at in range(0, len(one.frames), length)]


@remembered
def _stamps(model: Folder, _: str) -> Stamps:
    return stamps_of(CountingModel.read(model).figures)


def _place(span: _Span, model: Folder, key: str | None) -> SbcError | None:
    frames, background, found = span.frames.copy(), span.period.background(), [np.zeros(0, DETECTION)]

    def look(stamps: Stamps) -> None:
        assert background is not None
        for number, frame in enumerate(read(span.chosen)):
            detections = detect(frame, background, stamps)
            if detections is None:
                frames["is_usable"][number * span.stride :][: span.stride] = False
            else:
                detections["frame"] = frames["frame"][number * span.stride]
                found.append(detections)

    if background is None:
        frames["is_usable"] = False
    elif key is not None and (error := attempt(look, _stamps(model, key))):
        return error
    span.file.write_tables("", {"frames": frames, "detections": np.concatenate(found)})
    return None
