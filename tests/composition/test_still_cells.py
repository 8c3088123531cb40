"""Still cells are carried forward, with bounds that still hold."""

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.composition.features.video import VideoDescriptor
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.still import StillPeriod, Window, describe_windows
from dask_sbc.engine.composer import Composer
from dask_sbc.store.records import Settings
from tests.support import street, synthetic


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
    clip, descriptor = verge(0, 12.8), VideoDescriptor()
    every = np.stack([ENCODER.encode(features) for features in descriptor.describe(clip, 0, 64)])
    changes = np.zeros(every.shape[:3], np.bool_)
    changes[20, 10, 7] = changes[21, 11, 9] = changes[28] = changes[33, 2, 3] = True

    def changing(period, window):
        return changes[[*period, *window]].any(axis=0)

    def windows(start):
        def described(steps, box):
            assert steps.start >= start - start % 56
            return every[steps.start : steps.stop, *box]

        return describe_windows(described, range(start - start % 56, 65, 8), start, changing, lambda t: t - t % 56)

    whole = windows(0)
    assert [one.period and one.period.steps.start for one in whole] == [0, 0, 0, None, 32, 40, 40, 56]
    assert [one.repeats for one in whole] == [False, True, False, False, False, False, True, False]
    assert whole[2].box == np.s_[10:12, 7:10] and whole[4].box == np.s_[2:3, 3:4]
    expected = every[np.r_[np.tile(np.r_[0:4], 6), 24:32, 32:36, 32:36, np.tile(np.r_[40:44], 4), 56:60, 56:60]]
    expected[16:24, 10:12, 7:10], expected[32:40, 2, 3] = every[16:24, 10:12, 7:10], every[32:40, 2, 3]
    np.testing.assert_array_equal(np.concatenate([one.cells for one in whole]), expected)
    for start in 16, 40, 56:
        np.testing.assert_equal(windows(start), whole[start // 8 :])


def composer_of(reference):
    return Composer(
        synthetic.index([reference], True), Settings(True, 48, 10, False, (16, 8, 128), "video", ("composition",))
    )


EMPTY, BOX = np.s_[0:0, 0:0], np.s_[2:7, 3:9]


def composition_of(composer, cells, start, box=None):
    """With a `box`, the other cells repeat a period that began two windows earlier."""
    period = StillPeriod(range(start - 32, start - 28), cells[:4], np.zeros((12, 16), np.bool_), {})
    window = Window(cells, start) if box is None else Window(cells, start, period, box)
    return composer.compose_run([window], (48, 64))[0].composition


@pytest.mark.parametrize("box", [EMPTY, BOX])
@pytest.mark.parametrize("steps", [8, 14])
def test_carried_regions_have_the_evidence_that_they_claim(steps, box):
    rng = np.random.default_rng(0)
    reference = synthetic.descriptors(rng, 16, 12, 16)
    cells = synthetic.noisy(rng, reference[1:5], 3)[np.arange(steps) % 4]
    cells[:, *box] = synthetic.noisy(rng, reference[1 : 1 + steps], 1)[:, *box]
    composer = composer_of(reference)
    model, composed = composer.index.model, composition_of(composer, cells, 32, box)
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
    composed = composition_of(composer_of(reference[:end]), reference, 32, EMPTY)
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
