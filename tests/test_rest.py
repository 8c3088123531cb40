"""Still cells are carried forward, with bounds that still hold; and reading only what is used changes no frame."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.composition import rest
from dask_sbc.composition.features.filters import rows_of
from dask_sbc.composition.features.video import VideoDescriptor
from dask_sbc.composition.model import Encoder
from dask_sbc.engine.composer import Composer, Window
from dask_sbc.media import videos
from dask_sbc.media.source import Source
from dask_sbc.store.records import Settings
from tests import street, synthetic


@pytest.mark.parametrize("shape", [(16, 24), (19, 13), (5, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_each_patch_keeps_the_largest_change_of_its_sum_and_of_a_value(shape, dtype):
    first, *later = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(4, *shape, 3), dtype=dtype)
    rows, columns = ([max(0, min(at, side - 8)) for at in range(0, side, 8)] for side in shape)
    sums, peaks = np.zeros((2, len(rows), len(columns)), np.int32)
    for frame in later:
        rest._note_changes(rows_of(first), rows_of(frame), sums, peaks)
    changes = [[(np.int64(later) - first)[:, y : y + 8, x : x + 8] for x in columns] for y in rows]
    np.testing.assert_array_equal(sums, [[abs(one.sum(axis=(1, 2, 3))).max() for one in row] for row in changes])
    np.testing.assert_array_equal(peaks, [[abs(one).max() for one in row] for row in changes])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_change_that_leaves_the_means_alone_is_no_rest(scale):
    stripes = np.tile(np.uint8([30, 220]).repeat(4)[:, None], (16, 2, 3)) * scale
    red, green = (np.full((8, 8, 3), colour, np.uint8) * scale for colour in ((200, 20, 20), (20, 200, 20)))
    assert rest.still_cells([stripes, stripes + scale], 4).all()
    for frames in [stripes, np.roll(stripes, 1, axis=1)], [red, green], [stripes, stripes + 4 * scale]:
        assert not rest.still_cells(frames, 4).any()


def test_cells_are_still_away_from_a_change_and_only_if_most_are():
    first = synthetic.image(0, 90, 130)
    small, large = first.copy(), first.copy()
    small[42:45, 66:69] ^= 128
    large[:40, :70] ^= 128
    expected = np.ones((23, 33), np.bool_)
    expected[8:14, 14:20] = False
    np.testing.assert_array_equal(rest.still_cells([first, small, first], 4), expected)
    assert not rest.still_cells([first, large], 4).any()


def verge(seed, seconds, *things):
    """The part of the street that its usual walkers never enter, on a day without wind."""
    return street.filmed(street.street(seed, seconds, *things, wind=False)[:, :60], seed, noise=1)


def test_only_still_cells_repeat_and_the_others_are_described_as_ever():
    clip = verge(0, 8, street.Thing(40, 30, 20.0, 3.9, 4.1, (6, 4)), street.Thing(0, 0, 0, 5.5, 5.7, (50, 90)))
    descriptor, encoder = VideoDescriptor(), Encoder(100 * np.eye(16, dtype=np.float32), np.full(16, 99, np.float32))
    every = np.stack([encoder.encode(features) for features in descriptor.describe(clip, 0, 40)])
    cells = rest.describe_windows(descriptor, encoder, clip, 0, [0, 8, 16, 24, 32, 40])
    first, second, third, busy, last = (rest.repeating(window) for window in np.split(cells, 5))
    assert first.all() and second.all() and last.all() and busy is None
    assert 0.75 < third.mean() < 0.95 and not third[10:12, 7:10].any()
    described = np.r_[0:4, 8:12, 16:20, 24:36]
    np.testing.assert_array_equal(cells[described], every[described])
    np.testing.assert_array_equal(cells[20:24, ~third], every[20:24, ~third])
    later = rest.describe_windows(descriptor, encoder, clip[32 - descriptor.halo :], descriptor.halo, [0, 8, 16, 24])
    np.testing.assert_array_equal(later, cells[16:])


@pytest.mark.parametrize("seed", range(4))
def test_the_features_of_an_area_are_those_of_the_whole_picture(seed):
    rng, clip = np.random.default_rng(seed), synthetic.clip(seed, 9, 45, 62)
    areas = [tuple(slice(*sorted(rng.choice(cells + 1, 2, False))) for cells in (12, 16)) for _ in range(5)]
    parts, wholes = VideoDescriptor().describe_within(clip, 0, areas), VideoDescriptor().describe(clip, 0, 5)
    for area, part, whole in zip(areas, parts, wholes, strict=True):
        np.testing.assert_array_equal(part, whole[area])


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("steps", [8, 14])
def test_carried_regions_have_the_evidence_that_they_claim(steps, moving):
    rng = np.random.default_rng(0)
    references = [synthetic.descriptors(rng, 16, 12, 16)]
    cells = synthetic.noisy(rng, references[0][1:5], 3)[np.arange(steps) % 4]
    if moving:
        cells[:, 2:7, 3:9] = synthetic.noisy(rng, references[0][1 : 1 + steps, 2:7, 3:9], 3)
    assert rest.repeating(cells).sum() == 12 * 16 - 30 * moving
    index, settings = synthetic.index(references, True), Settings(True, 48, 10, False, (16, 8, 128), shortcuts=True)
    composer = Composer(index, settings)
    composed = composer.compose(Window(cells, 32, (48, 64))).composition
    null_bits, (_, kinds) = index.model.null.evaluate(cells)[0], index.model.null.evaluate(references[0])
    shift_bits = np.log2((np.add(references[0].shape[:3], cells.shape[:3]) - 1).prod())
    for label, region in enumerate(composed.regions, 1):
        own = np.argwhere(composed.pieces == label)
        theirs = tuple((own + region["shift"] + (32, 0, 0)).T)
        assert min(axis.min() for axis in theirs) >= 0
        shells = np.linalg.norm(cells[tuple(own.T)].astype(int) - references[0][theirs], axis=1).astype(int)
        evidence = null_bits[tuple(own.T)] - index.model.match_bits[kinds[theirs], shells]
        assert region["les"] == pytest.approx(evidence.sum() - shift_bits, rel=1e-4)
    assert (composed.pieces > 0).mean() > 0.95
    full = replace(composer, settings=msgspec.structs.replace(settings, shortcuts=False))
    assert 0.9 * full.compose(Window(cells, 32, (48, 64))).composition.lower < composed.lower <= composed.upper


def test_a_still_scene_is_quiet_and_what_crosses_it_is_found():
    normal = [verge(seed, 20, street.walker(4, y=40)) for seed in range(2)]
    detector = sbc.Detector.fit(normal, source_fps=street.FPS)
    clip = verge(5, 30, street.walker(15, y=40, speed=70))
    events = detector.predict(clip, source_fps=street.FPS).events
    assert len(events) and events.start_seconds.min() > 14 and events.end_seconds.max() < 18


def test_frames_that_are_passed_over_change_no_other(tmp_path):
    path = synthetic.write_video(tmp_path / "clip.mp4", synthetic.clip(0, 60, 64, 96), options={"bf": "3", "g": "25"})
    source = Source("clip", "video", str(path), "")
    marks = videos.probe(source).marks
    every = np.stack(list(videos.read(source, marks, (64, 96))))
    for seed in range(8):
        some = np.unique(np.random.default_rng(seed).integers(60, size=9))
        np.testing.assert_array_equal(list(videos.read(source, marks[some], (64, 96))), every[some])
    for size in (21, 32), (20, 31), (22, 33):
        plain, in_planes = (np.stack(list(videos.read(source, marks, size, way))).astype(int) for way in (False, True))
        assert 0 < np.abs((plain - in_planes) @ (0.299, 0.587, 0.114)).mean(axis=(0, 1)).max() < 2
