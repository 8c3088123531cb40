"""Any stretch of a video is read exactly, and a damaged one is refused."""

import numpy as np
import pytest

from dask_sbc import SbcError
from dask_sbc.media import videos
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import Timeline, frame_rate
from tests import naive, synthetic

FRAMES, SIZE = 30, (32, 48)
FORMATS = [
    *[(suffix, "libx264", {}) for suffix in ("mp4", "mkv", "avi", "ts")],
    *[(suffix, "libx264", {"x264-params": "open-gop=1:scenecut=0"}) for suffix in ("mp4", "mkv", "ts")],
    *[(suffix, "libx264", {"x264-params": "intra-refresh=1", "bf": "0"}) for suffix in ("mp4", "mkv", "avi", "ts")],
    *[(suffix, "mpeg4", {}) for suffix in ("mp4", "mkv", "avi")],
    ("ts", "mpeg2video", {}),
]


def source_at(path):
    return Source(path.name, "video", str(path), "")


@pytest.mark.parametrize(("suffix", "codec", "options"), FORMATS, ids=str)
def test_any_stretch_equals_decoding_the_whole_file(tmp_path, suffix, codec, options):
    path = synthetic.write_video(tmp_path / f"clip.{suffix}", synthetic.clip(0, FRAMES, *SIZE), 25, codec, options)
    whole, probe = naive.decode_whole(path), videos.probe(source_at(path))
    assert (probe.frames, probe.size) == (FRAMES, SIZE)
    np.testing.assert_allclose(probe.times, np.arange(FRAMES + 1) / 25, atol=1e-3)
    for stretch in [slice(None), slice(3, None, 7), *(slice(start, start + 3) for start in range(FRAMES))]:
        read = np.stack(list(videos.read(source_at(path), probe.marks[stretch], SIZE)))
        np.testing.assert_array_equal(read, whole[stretch], err_msg=str(stretch))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_video_of_one_frame(tmp_path, suffix):
    path = synthetic.write_video(tmp_path / f"one.{suffix}", synthetic.clip(0, 1))
    probe = videos.probe(source_at(path))
    assert probe.times[-1] > 0
    np.testing.assert_array_equal(list(videos.read(source_at(path), probe.marks, SIZE)), naive.decode_whole(path))


@pytest.mark.parametrize("kept", [0.02, 0.6])
@pytest.mark.parametrize(
    ("suffix", "muxing"), [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})]
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix, muxing, kept):
    path = synthetic.write_video(tmp_path / f"cut.{suffix}", synthetic.clip(0, 100), container_options=muxing)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(SbcError, match=f"cut.{suffix}: "):
        videos.probe(source_at(path))


def test_a_playlist_is_not_followed(tmp_path):
    synthetic.write_video(tmp_path / "other.mp4", synthetic.clip(0))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(SbcError, match="is not a video"):
        videos.probe(source_at(tmp_path / "list.mp4"))


@pytest.mark.parametrize("rate", [0.2, 10, 25, 30000 / 1001, 30, 60])
def test_the_frame_rate_survives_rounded_timestamps(rate):
    assert frame_rate((np.arange(600) / rate).round(3)) == pytest.approx(rate)


@pytest.mark.parametrize("frames", [1, 2, 7, 50])
@pytest.mark.parametrize("source_fps", [5, 24, 25, 30, 60])
def test_time_steps_cover_every_source_frame(source_fps, frames):
    timeline = Timeline(np.arange(frames + 1) / source_fps, 25)
    working = np.arange(timeline.working_frames)
    nearest = np.minimum(working * source_fps / 25, frames - 1)
    assert np.abs(timeline.shown_at(working) - nearest).max() <= 0.57
    first, last = timeline.covered(np.arange(0, timeline.working_frames + 2, 2))
    assert {frame for a, b in zip(first, last, strict=True) for frame in range(a, b + 1)} == set(range(frames))
