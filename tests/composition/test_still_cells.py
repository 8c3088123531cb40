"""Still cells are carried forward, with bounds that still hold."""

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.composition.features.video import VideoDescriptor
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.still import StillPeriod, Window, _track_changes, describe_windows, still_cells
from dask_sbc.engine.composer import Composer
from dask_sbc.frame_buffer import FrameBuffer
from dask_sbc.imaging.filters import interleaved_rows
from dask_sbc.store.records import Settings
from tests.support import street, synthetic


@pytest.mark.parametrize("shape", [(16, 24), (19, 13), (5, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_each_patch_keeps_the_largest_change_of_its_sum_and_of_a_value(shape, dtype):
    first, *later = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(4, *shape, 3), dtype=dtype)
    rows, columns = ([max(0, min(at, side - 8)) for at in range(0, side, 8)] for side in shape)
    sums, peaks = np.zeros((2, len(rows), len(columns)), np.int32)
    for frame in later:
        _track_changes(interleaved_rows(first), interleaved_rows(frame), sums, peaks)
    changes = [[(np.int64(later) - first)[:, y : y + 8, x : x + 8] for x in columns] for y in rows]
    np.testing.assert_array_equal(sums, [[abs(one.sum(axis=(1, 2, 3))).max() for one in row] for row in changes])
    np.testing.assert_array_equal(peaks, [[abs(one).max() for one in row] for row in changes])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_change_that_leaves_the_means_alone_is_no_rest(scale):
    stripes = np.tile(np.uint8([30, 220]).repeat(4)[:, None], (16, 2, 3)) * scale
    red, green = (np.full((8, 8, 3), colour, np.uint8) * scale for colour in ((200, 20, 20), (20, 200, 20)))
    assert still_cells([stripes, stripes + scale], 4).all()
    for frames in [stripes, np.roll(stripes, 1, axis=1)], [red, green], [stripes, stripes + 4 * scale]:
        assert not still_cells(frames, 4).any()


def test_cells_are_still_away_from_a_change_and_only_if_most_are():
    first = synthetic.image(0, 90, 130)
    small, large = first.copy(), first.copy()
    small[42:45, 66:69] ^= 128
    large[:40, :70] ^= 128
    expected = np.ones((23, 33), np.bool_)
    expected[8:14, 14:20] = False
    np.testing.assert_array_equal(still_cells([first, small, first], 4), expected)
    assert not still_cells([first, large], 4).any()


def verge(seed, seconds, *things):
    """The part of the street that its usual walkers never enter, on a day without wind."""
    return street.filmed(street.street(seed, seconds, *things, wind=False)[:, :60], seed, noise=1)


ENCODER = Encoder(100 * np.eye(16, dtype=np.float32), np.full(16, 99, np.float32))


@pytest.mark.parametrize("area", [np.s_[:3, 9:20], np.s_[5:6, 31:], np.s_[7:15, :]])
def test_the_features_of_an_area_are_those_that_it_has_in_the_whole_picture(area):
    clip, descriptor = street.filmed(street.street(0, 2, street.walker(0, y=30))[:, :58], 0), VideoDescriptor(3)
    whole, part = (np.stack(list(descriptor.describe(clip, 1, 5, *given))) for given in ([], [area]))
    np.testing.assert_array_equal(part, whole[:, *area])


def test_still_cells_keep_their_period_across_windows_and_the_others_are_described_as_ever():
    clip = verge(0, 11.2, street.Thing(40, 30, 20.0, 3.9, 4.1, (6, 4)), street.Thing(0, 0, 0, 5.5, 5.7, (50, 90)))
    descriptor = VideoDescriptor()
    every = np.stack([ENCODER.encode(features) for features in descriptor.describe(clip, 0, 56)])

    def windows(start):
        first = start - start % 48
        numbers = np.arange(max(0, 2 * first - descriptor.halo), len(clip))  # no earlier frame may be needed
        frames, edges = FrameBuffer(lambda rows: iter(clip[numbers[rows]]), numbers), range(first, 57, 8)
        return describe_windows(descriptor, ENCODER, frames, edges, start, lambda _: None, lambda t: t - t % 48)

    whole = windows(0)
    assert [one.period and one.period.start for one in whole] == [0, 0, 0, None, 32, 32, 48]
    assert [one.repeats for one in whole] == [False, True, False, False, False, True, False]
    assert 0.75 < whole[2].still.mean() < 0.95 and not whole[2].still[10:12, 7:10].any()
    expected = every[np.r_[np.tile(np.r_[0:4], 6), 24:32, np.tile(np.r_[32:36], 4), 48:52, 48:52]]
    expected[16:24, ~whole[2].still] = every[16:24, ~whole[2].still]
    np.testing.assert_array_equal(np.concatenate([one.cells for one in whole]), expected)
    assert (whole[2].cells[:, ~whole[2].still] != whole[1].cells[:, ~whole[2].still]).any()
    for start in 16, 48:
        np.testing.assert_equal(windows(start), whole[start // 8 :])


def composer_of(reference):
    return Composer(
        synthetic.index([reference], True), Settings(True, 48, 10, False, (16, 8, 128), "video", ("composition",))
    )


def all_but_a_box():
    still = np.ones((12, 16), np.bool_)
    still[2:7, 3:9] = False
    return still


def composition_of(composer, cells, start, still=None):
    """With `still` cells, those repeat a period that began two windows earlier."""
    period = None if still is None else StillPeriod(start - 32, cells[:4], None, still, {})
    return composer.compose_run([Window(cells, start, period, still)], (48, 64))[0].composition


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("steps", [8, 14])
def test_carried_regions_have_the_evidence_that_they_claim(steps, moving):
    rng = np.random.default_rng(0)
    reference, still = synthetic.descriptors(rng, 16, 12, 16), all_but_a_box() | (not moving)
    cells = synthetic.noisy(rng, reference[1:5], 3)[np.arange(steps) % 4]
    if moving:
        cells = np.where(still[..., None], cells, synthetic.noisy(rng, reference[1 : 1 + steps], 1))
    composer = composer_of(reference)
    model, composed = composer.index.model, composition_of(composer, cells, 32, still)
    null_bits, (_, kinds) = model.null.evaluate(cells)[0], model.null.evaluate(reference)
    shift_bits = np.log2((np.add(reference.shape[:3], cells.shape[:3]) - 1).prod())
    for label, region in enumerate(composed.regions, 1):
        own = np.argwhere(composed.pieces == label)
        theirs = tuple((own + region["shift"] + (32, 0, 0)).T)
        assert min(axis.min() for axis in theirs) >= 0
        shells = np.linalg.norm(cells[tuple(own.T)].astype(int) - reference[theirs], axis=1).astype(int)
        evidence = null_bits[tuple(own.T)] - model.match_bits[kinds[theirs], shells]
        assert region["les"] == pytest.approx(evidence.sum() - shift_bits, rel=1e-4)
    assert (composed.pieces > 0).mean() > 0.95
    assert 0.9 * composition_of(composer, cells, 32).lower < composed.lower <= composed.upper


@pytest.mark.parametrize(("end", "regions"), [(16, 1), (12, 2)])
def test_still_cells_stay_one_piece_until_the_reference_ends(end, regions):
    reference = synthetic.descriptors(np.random.default_rng(0), 4, 12, 16)[np.arange(16) % 4]
    composed = composition_of(composer_of(reference[:end]), reference, 32, np.ones((12, 16), np.bool_))
    assert composed.pieces.all() and len(composed.regions) == regions


def test_still_cells_are_searched_once_for_all_their_windows(monkeypatch):
    clips = [verge(seed, 20, street.walker(4, y=40)) for seed in range(2)]
    detector, searched, grow = sbc.Detector.fit(clips, source_fps=street.FPS), [], ReferenceIndex.grow
    monkeypatch.setattr(ReferenceIndex, "grow", lambda *given: searched.append(given[1].left_out) or grow(*given))
    clip = verge(5, 32)
    clip[::3, 30:34, 60:64] = 255  # a lamp that blinks, so that the camera is never at rest
    cells = detector.predict(clip, source_fps=street.FPS).irregularity.size
    assert [len(one) for one in searched] == [4, 32, 32, 32, 32, 32]
    assert sum(one.size for one in searched) < 0.2 * cells


def test_a_still_scene_is_quiet_and_what_crosses_it_is_found():
    normal = [verge(seed, 20, street.walker(4, y=40)) for seed in range(2)]
    detector = sbc.Detector.fit(normal, source_fps=street.FPS)
    clip = verge(5, 30, street.walker(15, y=40, speed=70))
    events = detector.predict(clip, source_fps=street.FPS).events
    assert len(events) and events.start_seconds.min() > 14 and events.end_seconds.max() < 18
