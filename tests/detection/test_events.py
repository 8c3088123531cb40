"""From maps of surprise and their causes to events."""

from itertools import count, permutations

import numpy as np
import pytest

from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import find_events, lowest_level

THRESHOLD, STEP_SECONDS = 10, 0.2
NAMES = "composition", "speed", "direction", "place", "still"
CAUSES = causes_named(NAMES, temporal=True)


class Maps:
    def __init__(self, steps=150):
        self.surprise, self.causes = np.zeros((steps, 40, 60), np.float32), np.zeros((steps, 40, 60), np.uint8)

    def add(self, cause, surprise, *where):
        self.surprise[where], self.causes[where] = surprise, NAMES.index(cause)
        return self

    def events(self, level=-1):
        steps = (step for step in zip(count(), self.surprise, self.causes) if step[1].max() > level)
        return find_events(steps, THRESHOLD, CAUSES, STEP_SECONDS, len(self.surprise))


def scattered(seed):
    """Things of any size and strength that drift, stay, come and go."""
    rng, maps = np.random.default_rng(seed), Maps()
    for _ in range(rng.integers(2, 14)):
        cause, start, (y, x), size = (
            rng.choice(NAMES),
            rng.integers(140),
            rng.uniform(0, (38, 58)),
            rng.integers(1, 9),
        )
        (down, across), surprise = rng.normal(0, 0.7, 2) * (cause != "still"), rng.uniform(7, 40)
        for step in range(start, min(150, start + rng.integers(1, 60))):
            y, x = np.clip((y + down, x + across), 0, (38, 58))
            if rng.random() < 0.85:
                value = np.rint(surprise * rng.uniform(0.7, 1.3))
                maps.add(cause, value, step, slice(int(y), int(y) + size), slice(int(x), int(x) + size))
    return maps


def described(events):
    return [(event.box.tolist(), event.peak, event.peak_cell, event.cause) for event in events]


@pytest.mark.parametrize("seed", range(40))
def test_events_never_nest_and_hold_their_peaks(seed):
    maps = scattered(seed)
    events = maps.events()
    for inner, outer in permutations((event.box for event in events), 2):
        assert not ((outer[:, 0] <= inner[:, 0]) & (inner[:, 1] <= outer[:, 1])).all()
    for box, peak, cell, cause in events:
        assert (peak, cause) == (maps.surprise[cell], CAUSES[maps.causes[cell]]) and peak > THRESHOLD
        assert ((box[:, 0] <= cell) & (cell < box[:, 1])).all()
        assert (box[:, 0] >= 0).all() and (box[:, 1] <= maps.surprise.shape).all()
    assert described(maps.events(lowest_level(THRESHOLD, CAUSES))) == described(events)


@pytest.mark.parametrize(("during", "count"), [(np.s_[:], 1), (np.s_[30:45], 2)])
def test_overlapping_events_of_two_channels_are_one_if_they_begin_and_end_together(during, count):
    maps = Maps().add("still", 30, np.s_[:], np.s_[18:30], np.s_[5:50])
    assert len(maps.add("place", 30, during, np.s_[8:20], np.s_[10:45]).events()) == count


def test_what_happens_within_an_event_is_part_of_it():
    maps = Maps().add("place", 20, *np.s_[20:100, 5:9, 5:9])
    for step in range(20, 100):
        maps.add("place", 20, step, slice(5, 9), slice(step // 2, step // 2 + 4))
    (event,) = maps.add("still", 15, *np.s_[50:60, 6:8, 20:22]).events()
    assert (event.cause.name, event.box[0].tolist()) == ("place", [20, 100])


def test_a_faint_stretch_joins_two_fragments_and_alone_is_no_event():
    maps = Maps().add("place", 7, *np.s_[10:90, 5:9, 5:9])
    assert not maps.events()
    (event,) = maps.add("place", 20, *np.s_[10:20, 5:9, 5:9]).add("speed", 30, *np.s_[80:90, 5:9, 5:9]).events()
    assert (event.cause.name, event.box.tolist()) == ("speed", [[10, 90], [5, 9], [5, 9]])


@pytest.mark.parametrize(
    ("surprise", "steps", "side", "events"), [(15, 3, 3, 0), (15, 10, 3, 1), (40, 3, 3, 1), (15, 3, 12, 1)]
)
def test_a_burst_of_speed_must_last_or_be_strong_or_wide(surprise, steps, side, events):
    assert len(Maps().add("speed", surprise, *np.s_[20 : 20 + steps, :side, :side]).events()) == events
