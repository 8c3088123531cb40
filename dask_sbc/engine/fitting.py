"""The steps of fitting a reference, and all of them in one process for arrays in memory."""

from collections.abc import Callable, Sequence

import numpy as np

from dask_sbc.composition.features.network import Network
from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.learning import learn_model, sample_windows
from dask_sbc.composition.model import Model
from dask_sbc.composition.reference_index import ReferenceIndex, Router, route_keys
from dask_sbc.composition.shard import Segment, Shard, build_shard
from dask_sbc.detection.calibration import Calibration, HeldOut
from dask_sbc.engine.composer import Composer, VideoChannels, Window, in_process
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.holdout import windows_to_hold_out
from dask_sbc.engine.inspecting import PictureChannels, Pretrained, fit_picture_channels
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.shard_plans import identity, plan_shards, shard_capacity
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.engine.teaching import calibrate_channels, learn_lessons, map_here
from dask_sbc.store.contents import Contents
from dask_sbc.store.layout import Placed, ShardRecord
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Settings


def learning_sample(grids: Sequence[CellGrid]) -> tuple[str, list[Chunk]]:
    """The key of the model of these items, and the chunks that it is learned from."""
    windows = sample_windows([grid.shape for grid in grids])
    key = key_of(grids[0].settings, [(identity(grids[item]), start, stop) for item, start, stop in windows])
    return key, [grids[item].chunk(start, stop) for item, start, stop in windows]


def index_segments(record: ShardRecord, volumes: Sequence[np.ndarray], model: Model) -> Shard:
    """The shard that holds these cells, one volume for each of the record's segments."""
    segments = [
        Segment(s.item, s.mirrored, s.start, cells, s.turn) for s, cells in zip(record.segments, volumes, strict=True)
    ]
    return build_shard(segments, model.null, model.keys)


@in_process()
def fit_in_memory(
    probed: Sequence[ProbedSource], settings: Settings, network: Network | None = None
) -> tuple[Contents, ReferenceIndex]:
    grids = [CellGrid(one, settings, None if network is None else lambda: network) for one in probed]
    key, sample = learning_sample(grids)
    model = learn_model([np.stack(list(chunk.features())) for chunk in sample], settings.descriptor)
    plans = list(plan_shards(grids, 0, key, shard_capacity(grids[0])))
    shards = [index_segments(p.record, [chunk.cells(model.encoder) for chunk in p.chunks], model) for p in plans]
    items = [one.item(settings.fps) for one in probed]
    contents = Contents(settings, key).extended(items, [plan.record for plan in plans])
    router = Router.of(map(route_keys, shards), contents.shard_extents()) if len(shards) > MAX_SHARDS else None
    index = ReferenceIndex(settings.descriptor, model, contents.volumes(), len(shards), shards.__getitem__, router)
    return contents, index


@in_process()
def fit_detector(probed: Sequence[ProbedSource], options: FitOptions, rate: float) -> tuple[Composer, Calibration]:
    """Fit all the channels, and judge parts of the reference by the rest of it."""
    settings, network = options.settings_and_network(probed)
    contents, index = fit_in_memory(probed, settings)
    held_out = _hold_out(contents, index, rate)
    if settings.temporal:
        grids = (CellGrid(one, settings) for one in probed)
        observations = [grid.chunk_to_observe(0, grid.shape[0]).observe()[1] for grid in grids]
        lessons = learn_lessons(observations, map_here)
        scales, combined, _ = calibrate_channels(observations, lambda: lessons, held_out, settings, map_here)
        channels = VideoChannels(lessons.experience(settings.mirror), scales)
        return Composer(index, settings, None, False, channels), Calibration(combined, settings.step_seconds, True)
    pretrained, looks = None, []
    if network is not None:
        described, its_index = fit_in_memory(probed, settings.pretrained, network)
        pretrained = Pretrained(network, Composer(its_index, described.settings, outlines=False))
        looks = _hold_out(described, its_index, rate)
    places, balance, combined = fit_picture_channels(contents, held_out, looks, _reader(contents, index), map_here)
    composer = Composer(index, settings, None, False, PictureChannels(places, balance, pretrained))
    return composer, Calibration(combined, None, True)


def _reader(contents: Contents, index: ReferenceIndex) -> Callable[[Placed], np.ndarray]:
    """What gives the cells of a whole segment."""
    numbers = {record.key: number for number, record in enumerate(contents.shards)}

    def cells_of(placed: Placed) -> np.ndarray:
        segment = placed.segment
        return (
            index.shard(numbers[placed.shard])
            .cells[placed.rows(segment.start, segment.stop)]
            .reshape(*segment.shape, -1)
        )

    return cells_of


def _hold_out(contents: Contents, index: ReferenceIndex, rate: float) -> list[HeldOut]:
    composer, cells_of, held_out = Composer(index, contents.settings, outlines=False), _reader(contents, index), []
    for window in windows_to_hold_out(contents, [], 0, rate):
        cells = cells_of(window.placed)[window.start - window.placed.segment.start :][: window.shape[0]]
        composed = composer.compose(Window(cells, window.start, window.size, window.exclusion))
        held_out.append(window.scored(composed.irregularity, contents.settings))
    return sorted(held_out)
