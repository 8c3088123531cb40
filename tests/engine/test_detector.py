"""`compose` and `Detector` give what `score` gives, without a cluster, a file or a socket."""

import dataclasses
import gc
import itertools
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import pandas as pd
import pytest

import dask_sbc as sbc
from dask_sbc.store.extents import RECORD_FIELDS
from tests.support import synthetic
from tests.support.synthetic import walking, weave

CLIPS = {f"{i}": walking(i) for i in range(4)}
PICTURES = {f"{i}": weave(i) for i in range(8)}


@pytest.fixture(scope="module")
def scene(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit(CLIPS, tmp_path_factory.mktemp("scene") / "ref", source_fps=25)


@pytest.fixture(scope="module")
def inspector():
    return sbc.Detector.fit(PICTURES)


def intruded():
    return np.concatenate([walking(7, 150, (40, 110)), walking(8, 133, (100, 133))])


def assert_same(prediction, result):
    assert (prediction.score, prediction.threshold) == (result.score, result.threshold)
    assert prediction.flagged == result.flagged
    np.testing.assert_array_equal(prediction.irregularity, result.irregularity)
    np.testing.assert_array_equal(prediction.frame_scores, result.frame_scores)
    np.testing.assert_array_equal(prediction.frame_steps, result.frame_steps)
    pd.testing.assert_frame_equal(prediction.events, result.events.drop(columns=list(RECORD_FIELDS), errors="ignore"))


RESTLESS = synthetic.clip(0, 120)  # no cell of it is still


@pytest.mark.parametrize(("query", "reference"), [(weave(9, True), PICTURES), (RESTLESS[20:110], {"0": RESTLESS})])
def test_compose_equals_score(query, reference, client, tmp_path):
    composed = sbc.compose(query, reference, mirror=True)
    fitted = sbc.fit(reference, tmp_path / "reference", mirror=True, max_size="none")
    stored = sbc.score({"q": query}, fitted, tmp_path / "results")["q"]
    assert (composed.ges_lower, composed.ges_upper) == (stored.ges_lower, stored.ges_upper)
    np.testing.assert_array_equal(composed.pes, stored.pes)
    np.testing.assert_array_equal(composed.pieces, stored.pieces)
    assert len(composed.regions()) > 0
    pd.testing.assert_frame_equal(composed.regions(), stored.regions())


@pytest.mark.parametrize("shard_bytes", ["64 MiB", "40 kB"])
def test_predict_equals_score_on_images(shard_bytes, client, tmp_path):
    query = np.kron(weave(9, True), np.ones((2, 2), np.uint8))
    with dask.config.set({"sbc.shard-bytes": shard_bytes}):
        detectors = sbc.Detector.fit(PICTURES), sbc.Detector(sbc.fit(PICTURES, tmp_path / "ref").url)
    stored = sbc.score({"q": query}, tmp_path / "ref", tmp_path / "results")["q"]
    for detector in detectors:
        assert_same(pickle.loads(pickle.dumps(detector)).predict(query), stored)
    assert detectors[0].predict(query).mask.shape == query.shape
    mask = detectors[0].predict(weave(9, True)).mask
    assert mask[20:28, 60:76].all() and not mask[56:].any() and not mask[:, :24].any()


@pytest.mark.parametrize("fps", [25, 60, 10, 24.3])
def test_predict_and_stream_equal_score_on_video(fps, scene, client, tmp_path):
    clip, detector = intruded(), sbc.Detector(scene)
    stored = sbc.score({"q": clip}, scene, tmp_path, source_fps=fps)["q"]
    assert len(stored.events) >= 1
    assert_same(prediction := detector.predict(clip, source_fps=fps), stored)
    assert prediction.mask.shape == clip.shape[:3] and prediction.mask[60:100, 4:22, 60:80].any()
    events = [dataclasses.asdict(event) for event in list(detector.stream(iter(clip), fps=fps))]
    streamed = pd.DataFrame(events).query("status == 'ended'").drop(columns="status")
    assert sorted(map(tuple, streamed.to_numpy().tolist())) == sorted(
        map(tuple, stored.events[streamed.columns].to_numpy().tolist())
    )


def test_a_stream_of_16_bits_needs_the_range_of_its_reference():
    detector = sbc.Detector.fit(clip := walking(0)[:16] * np.uint16(16), value_range=(0, 4095))
    detector.threshold = 20
    with pytest.raises(sbc.SbcError, match="frame 0: has 16 bits"):
        list(detector.stream(clip))
    assert not list(detector.stream(clip, value_range=(0, 4095)))


def test_12_bit_data_without_its_range_is_warned_of_once(inspector, scene, caplog):
    inspector.predict(weave(0) * np.uint16(16), value_range=(0, 4095))
    assert "12-bit" not in caplog.text
    inspector.predict(weave(0) * np.uint16(16))
    list(sbc.Detector(scene).stream(walking(0)[:8] * np.uint16(16)))
    assert caplog.text.count("12-bit") == 2


def test_fitting_in_memory_equals_fit(scene):
    clip = intruded()
    assert_same(sbc.Detector.fit(CLIPS, source_fps=25).predict(clip), sbc.Detector(scene).predict(clip))


def test_a_stream_tells_of_an_event_while_it_lasts_and_copes_with_a_reused_array(scene):
    clip, drawn, frame = walking(7, 720, (160, 620)), itertools.count(), np.empty((48, 96, 3), np.uint8)

    def camera():
        for frame[...] in clip:
            next(drawn)
            yield frame

    events = sbc.Detector(scene).stream(camera())
    event = next(events)
    assert event.status == "open" and abs(event.start_frame - 160) < 25 and next(drawn) < 370
    (event,) = [one for one in [event, *events] if one.status != "merged"]  # its middle may also seem to stay
    assert event.status == "ended" and abs(event.end_frame - 620) < 25


def test_a_stream_does_not_grow(scene):
    clip, held = walking(7, 64, (0, 64)), []
    # The fixture's cluster runs in this process too, and its monitor's buffers come and go.
    ours = [tracemalloc.Filter(False, f"*/{package}/*") for package in ("distributed", "psutil", "tornado", "asyncio")]

    def camera():
        for lap in range(50):
            yield from clip
            # The frames that are kept rise and fall with the stretches and the medians, over 40 laps.
            if lap in (9, 49):
                gc.collect()
                # Python's cache of attribute look-ups keeps up to 4096 names alive, and fills slowly.
                getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
                held.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces))

    detector = sbc.Detector(scene)
    detector.predict(clip)
    tracemalloc.start()
    try:
        assert list(detector.stream(camera()))
    finally:
        tracemalloc.stop()
    assert held[1] < 1.02 * held[0]


def test_no_footage_waits_for_the_garbage_collector():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        sbc.Detector.fit(CLIPS, source_fps=25).predict(intruded())
        gc.collect()
        in_cycles = {type(one) for one in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not {one for one in in_cycles if str(one.__module__).startswith("dask_sbc.detection")}


def test_an_empty_or_short_stream_has_no_events(scene):
    assert not list(sbc.Detector(scene).stream([])) and not list(sbc.Detector(scene).stream(CLIPS["0"][:1]))


def test_threads_share_a_detector(inspector):
    queries = [weave(20 + i, i % 2) for i in range(12)]
    with ThreadPoolExecutor(6) as pool:
        for query, prediction in zip(queries, pool.map(inspector.predict, queries), strict=True):
            np.testing.assert_array_equal(prediction.irregularity, inspector.predict(query).irregularity)


def test_no_cluster_file_or_socket():
    script = """
import os, sys
import dask_sbc as sbc
from tests.support.synthetic import walking, weave

def work():
    pictures = [weave(i) for i in range(3)]
    sbc.compose(weave(5), pictures).regions()
    sbc.Detector.fit(pictures).predict(weave(5, True)).events
    list(sbc.Detector.fit([walking(0), walking(1)]).stream(walking(2)))

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("socket.", "os.mkdir", "subprocess.")):
        print(event, arguments)

work()  # kernels may be compiled, and cached on disk
sys.addaudithook(watch)
work()
print(any(module in sys.modules for module in ("dask_sbc.cluster.connect", "dask_sbc.flows")))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(9), "holds no picture"),
        (np.zeros((0, 9)), "holds no picture"),
        (np.zeros((9, 9), complex), "holds no picture"),
        (np.zeros((2, 9, 9, 9)), "cannot read the shape"),
        (np.full((9, 9), np.nan), "NaN"),
        (np.full((9, 9), 200.0), "not from 0 to 1"),
        (np.zeros((5, 9, 9), np.uint8), "is a clip of 5 frames, and the reference is images"),
        ("picture.png", "must be an array, not str"),
        (None, "must be an array, not NoneType"),
    ],
)
def test_a_wrong_array_names_its_cause(array, cause, inspector):
    with pytest.raises(sbc.SbcError, match=cause):
        inspector.predict(array)
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.compose(array, synthetic.image(0))


def test_wrong_calls_name_their_cause(scene, inspector):
    detector, frame = sbc.Detector(scene), CLIPS["0"][0]
    for cause, call in {
        "is an image, and the reference is video": lambda: detector.predict(frame),
        "frame 1: is 96x24, and the frames before it were 96x48": lambda: list(detector.stream([frame, frame[::2]])),
        "frame 0: has the shape": lambda: list(detector.stream([CLIPS["0"]])),
        "frame 1: holds NaN": lambda: list(detector.stream([frame, frame * np.nan])),
        "fps must be above 0": lambda: detector.stream([], fps=0),
        "iterable of arrays, not str": lambda: detector.stream("camera.mp4"),
        "a stream needs video": lambda: inspector.stream([]),
        "try Detector.fit": lambda: sbc.Detector(frame),
        "no reference arrays": lambda: sbc.Detector.fit([]),
        "use compose or Detector.predict": lambda: sbc.score(frame, scene, None),
        "use Detector.fit": lambda: sbc.fit(frame, None),
        "path or URL is needed here, not NoneType": lambda: sbc.ingest(frame, None),
    }.items():
        with pytest.raises(sbc.SbcError, match=cause):
            call()
