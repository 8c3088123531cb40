"""The rule by which the benchmarks call a clip's events right or wrong."""

import pandas as pd
import pytest

from datasets import scenes
from datasets.scenes import Label, is_right

BAG = Label("incident", 10, 20, 100, 100, 120, 120)
ON_THE_BAG = (10, 20, 100, 100, 120, 120)


def events(*rows):
    return pd.DataFrame(rows, columns=["kind", *Label._fields[1:]])


@pytest.mark.parametrize(
    ("kinds", "quiet", "incident", "camera"),
    [
        ([], True, False, False),
        (["camera"], True, False, True),
        (["motion"], False, True, False),
        (["camera", "motion"], False, True, True),
    ],
)
def test_each_sort_wants_its_kind(kinds, quiet, incident, camera):
    table = events(*((kind, *ON_THE_BAG) for kind in kinds))
    assert [is_right(table, label) for label in (Label("quiet"), BAG, Label("camera"))] == [quiet, incident, camera]


@pytest.mark.parametrize(("start", "end", "right"), [(0, 9, False), (0, 10, True), (20, 30, True), (21, 30, False)])
def test_an_incident_is_met_in_time(start, end, right):
    assert is_right(events(("motion", start, end, *ON_THE_BAG[2:])), BAG) == right


@pytest.mark.parametrize(
    ("box", "right"),
    [((126, 100, 166, 120), True), ((127, 100, 167, 120), False), ((0, 0, 320, 240), False), ((0, 0, 9, 9), False)],
)
def test_a_quarter_of_the_event_is_inside_the_grown_box(box, right):
    assert is_right(events(("motion", 10, 20, *box)), BAG) == right


def test_one_event_must_be_right_in_both_time_and_place():
    assert not is_right(events(("motion", 0, 5, *ON_THE_BAG[2:]), ("motion", 10, 20, 0, 0, 9, 9)), BAG)


def test_labels_read_back(tmp_path):
    scenes.write_labels(tmp_path, {"yard/query/calm.mp4": Label("quiet"), "yard/query/bag.mp4": BAG})
    assert scenes.read(tmp_path)["yard"].labels == {"calm.mp4": Label("quiet"), "bag.mp4": BAG}
