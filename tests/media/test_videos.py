"""Any stretch of a video is read exactly, and one that is cut short is refused."""

import pickle
from fractions import Fraction

import av
import numpy as np
import pytest

from dask_sbc import SbcError
from dask_sbc.media import videos
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import Timeline, frame_rate
from dask_sbc.media.video_index import index_video
from tests.support import naive, synthetic
from tests.support.reading import footage_at, read

FRAMES, SIZE = 30, (32, 48)
FORMATS = [
    *[(suffix, "libx264", {}) for suffix in ("mp4", "mkv", "avi", "ts")],
    *[(suffix, "libx264", {"x264-params": "open-gop=1:scenecut=0"}) for suffix in ("mp4", "mkv", "ts")],
    *[(suffix, "libx264", {"x264-params": "intra-refresh=1", "bf": "0"}) for suffix in ("mp4", "mkv", "avi", "ts")],
    *[(suffix, "mpeg4", {}) for suffix in ("mp4", "mkv", "avi")],
    ("ts", "mpeg2video", {}),
]


CLIP = synthetic.clip(0, 12, *SIZE)


def record(path, frames=CLIP, *, codec="libx264", layout="yuv444p", ticks=None, sound=0, colour=None, tune=None):
    """A nearly lossless video, whose frames start at `ticks` of 1/25 s, with `sound` seconds of silence."""
    options = {
        "libx264": {"qp": "1", "g": "8", "bf": "2"},
        "libx265": {"x265-params": "lossless=1:log-level=none:pools=none"},
        "libvpx-vp9": {"lossless": "1"},
    }
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options.get(codec, {}))
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames.shape[1:3], layout
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        if tune:
            tune(stream)
        for tick, pixels in zip(range(len(frames)) if ticks is None else ticks, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else layout)
            frame = frame.reformat(format=layout, **colour or {})
            frame.pts, frame.time_base = int(tick), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode(None))
    return path


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_a_seek_table_gives_the_marks_in_a_fraction_of_their_bytes(suffix, tmp_path):
    path = synthetic.write_video(tmp_path / f"long.{suffix}", np.tile(CLIP, (50, 1, 1, 1)), 25, "libx264", {"g": "50"})
    table = videos.probe(source_at(path)).marks
    marks = index_video(str(path))[1]
    rows = np.random.default_rng(0).permutation(len(table))
    np.testing.assert_array_equal(table[rows], marks[rows])
    assert len(table) == len(marks) and len(pickle.dumps(table)) < marks.nbytes / 3


@pytest.mark.parametrize("suffix", ["ts", "avi", "h264"])
def test_a_late_frame_is_read_without_the_packets_before_it(suffix, tmp_path, monkeypatch):
    path = record(tmp_path / f"long.{suffix}", np.tile(CLIP, (20, 1, 1, 1)))
    source, read_packets, demux = Source("long", "video", str(path), ""), [], videos.packets
    marks = index_video(source.url)[1]
    monkeypatch.setattr(videos, "packets", lambda *a: (read_packets.append(one) or one for one in demux(*a)))
    np.testing.assert_allclose(next(videos.read(source, marks[221:222], SIZE)), CLIP[221 % 12], atol=6)
    assert 0 < len(read_packets) < 20


@pytest.mark.parametrize("suffix", ["ts", "avi", "h264"])
def test_a_late_frame_of_a_stream_with_intra_refresh_is_read_from_shortly_before_it(suffix, tmp_path, monkeypatch):
    clip, options = np.tile(CLIP, (100, 1, 1, 1)), {"x264-params": "intra-refresh=1", "bf": "0"}
    path = synthetic.write_video(tmp_path / f"long.{suffix}", clip, 25, "libx264", options)
    whole, marks, read_packets, demux = (
        naive.decode_whole(path),
        index_video(str(path))[1],
        [],
        videos.packets,
    )
    monkeypatch.setattr(videos, "packets", lambda *a: (read_packets.append(one) or one for one in demux(*a)))
    for frame in range(1100, 1130):
        read_packets.clear()
        np.testing.assert_array_equal(next(videos.read(source_at(path), marks[frame:][:1], SIZE)), whole[frame])
        assert 0 < len(read_packets) < 250


def assert_shows(path, frames, starts=None):
    np.testing.assert_allclose(read(path), frames / 255, atol=6 / 255)
    starts = np.arange(len(frames)) if starts is None else starts
    np.testing.assert_allclose(footage_at(path).probe.times, np.append(starts, starts[-1] + 1) / 25, atol=1e-3)


def source_at(path):
    return Source(path.name, "video", str(path), "")


@pytest.mark.parametrize(("suffix", "codec", "options"), FORMATS, ids=str)
def test_any_stretch_equals_decoding_the_whole_file(tmp_path, suffix, codec, options):
    path = synthetic.write_video(tmp_path / f"clip.{suffix}", synthetic.clip(0, FRAMES, *SIZE), 25, codec, options)
    whole, probe = naive.decode_whole(path), videos.probe(source_at(path))
    assert (probe.frames, probe.size, probe.loss) == (FRAMES, SIZE, "")
    np.testing.assert_allclose(probe.times, np.arange(FRAMES + 1) / 25, atol=1e-3)
    for stretch in [slice(None), slice(3, None, 7), *(slice(start, start + 3) for start in range(FRAMES))]:
        frames = np.stack(list(videos.read(source_at(path), probe.marks[np.arange(probe.frames)[stretch]], SIZE)))
        np.testing.assert_array_equal(frames, whole[stretch], err_msg=str(stretch))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_video_of_one_frame(tmp_path, suffix):
    path = synthetic.write_video(tmp_path / f"one.{suffix}", synthetic.clip(0, 1))
    probe = videos.probe(source_at(path))
    assert probe.times[-1] > 0
    np.testing.assert_array_equal(
        list(videos.read(source_at(path), index_video(str(path))[1], SIZE)), naive.decode_whole(path)
    )


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [("a.MP4", "libx264", "yuv444p10le"), ("a.mov", "libx265", "yuv444p"), ("é [1] 50%.webm", "libvpx-vp9", "yuv444p")],
)
def test_codecs_and_depths_at_an_odd_size(tmp_path, name, codec, layout):
    odd = np.ascontiguousarray(CLIP[:, 1:, 1:])
    assert_shows(record(tmp_path / name, odd, codec=codec, layout=layout), odd)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_turned_and_mirrored_video_is_shown_upright(tmp_path, turns, mirrored):
    path = record(tmp_path / "phone.mov")
    data, (cos, sin), sign = bytearray(path.read_bytes()), [(1, 0), (0, 1), (-1, 0), (0, -1)][turns], 1 - 2 * mirrored
    matrix = np.array([sign * cos, -sin, 0, sign * sin, cos, 0, 0, 0, 2**14]) * 2**16
    at = data.rindex(b"tkhd") + 44  # the track's display matrix, which PyAV writes only from version 18 on
    data[at : at + 36] = matrix.astype(">i4").tobytes()
    path.write_bytes(data)
    assert_shows(path, np.rot90(CLIP, turns, (1, 2))[:, :, :: -1 if mirrored else 1])


@pytest.mark.parametrize(("space", "code"), [("ITU601", 6), ("ITU709", 1)])
@pytest.mark.parametrize("levels", [1, 2], ids=["limited", "full"])
def test_ranges_and_colour_spaces(tmp_path, levels, space, code):
    def tag(stream):
        stream.codec_context.color_range, stream.codec_context.colorspace = levels, code

    colour = {"dst_colorspace": space, "dst_color_range": levels}
    assert_shows(record(tmp_path / "a.mkv", codec="ffv1", colour=colour, tune=tag), CLIP)


@pytest.mark.parametrize(("space", "code"), [("ITU601", 6), ("ITU709", 1)])
@pytest.mark.parametrize("levels", [1, 2], ids=["limited", "full"])
def test_shrinking_keeps_the_range_and_the_colour_space(tmp_path, levels, space, code):
    def tag(stream):
        stream.codec_context.color_range, stream.codec_context.colorspace = levels, code

    colour, plain = {"dst_colorspace": space, "dst_color_range": levels}, np.full((2, 70, 90, 3), (220, 90, 20), "u1")
    path = record(tmp_path / "a.mkv", plain, codec="ffv1", layout="yuv420p", colour=colour, tune=tag)
    source = Source("a", "video", str(path), "")
    shrunk = list(videos.read(source, index_video(source.url)[1], (15, 19)))
    np.testing.assert_allclose(shrunk, plain[:, :15, :19].astype(int), atol=4)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv"])
def test_files_that_were_joined_byte_by_byte_are_read_in_turn(tmp_path, suffix):
    clips = CLIP, CLIP[::-1, ::-1]
    parts = [record(tmp_path / f"{number}.{suffix}", clip).read_bytes() for number, clip in enumerate(clips)]
    (joined := tmp_path / f"joined.{suffix}").write_bytes(b"".join(parts))
    assert_shows(joined, np.concatenate(clips))


def test_a_title_that_is_not_utf_8(tmp_path):
    path = record(tmp_path / "a.mp4", tune=lambda stream: stream.container.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert_shows(path, CLIP)


def test_wide_pixels_are_made_square(tmp_path):
    path = record(tmp_path / "a.mp4", tune=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert footage_at(path).probe.size == (32, 96)
    np.testing.assert_allclose(read(path).reshape(-1, 32, 48, 2, 3).mean(axis=3), CLIP / 255, atol=0.05)


def test_sixteen_bit_video_keeps_every_bit(tmp_path):
    counts = CLIP[..., 0] * np.uint16(15)
    path = record(tmp_path / "a.mkv", counts, codec="ffv1", layout="gray16le")
    np.testing.assert_allclose(read(path, value_range=(0, 4095))[..., 1], counts / 4095, atol=1e-3)
    assert "--value-range" in footage_at(path).probe.warning


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("kind", ["late start", "pauses", "longer sound"])
def test_clocks(tmp_path, suffix, kind):
    starts = np.array([0, 1, 2, 4, 5, 200, 201, 202, 203, 230, 231, 232]) if kind == "pauses" else np.arange(12)
    ticks, sound = starts + 250 * (kind == "late start"), 3 * (kind == "longer sound")
    assert_shows(record(tmp_path / f"a.{suffix}", ticks=ticks, sound=sound), CLIP, starts)


def test_frames_that_an_edit_list_hides_are_left_out(tmp_path):
    assert_shows(record(tmp_path / "trimmed.mp4", ticks=np.arange(12) - 3), CLIP[3:])


@pytest.mark.parametrize(("suffix", "muxing"), [("mp4", {"movflags": "faststart"}), ("h264", {}), ("ts", {})])
def test_a_cut_in_the_last_frames_is_noticed(tmp_path, suffix, muxing):
    frames = synthetic.clip(0, 12, 96, 128)
    path = synthetic.write_video(tmp_path / f"cut.{suffix}", frames, options={"qp": "10"}, container_options=muxing)
    with av.open(str(path)) as container:
        last = [packet for packet in container.demux() if packet.size][-1]
    path.write_bytes(path.read_bytes()[: last.pos + (0 if suffix == "mp4" else last.size // 2)])
    with pytest.raises(SbcError, match="cut short"):
        videos.probe(source_at(path))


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


def test_skipping_frames_changes_none_of_the_others(tmp_path):
    path = synthetic.write_video(tmp_path / "clip.mp4", synthetic.clip(0, 60, 64, 96), options={"bf": "3", "g": "25"})
    source = Source("clip", "video", str(path), "")
    marks = index_video(source.url)[1]
    every = np.stack(list(videos.read(source, marks, (64, 96))))
    for seed in range(8):
        some = np.unique(np.random.default_rng(seed).integers(60, size=9))
        np.testing.assert_array_equal(list(videos.read(source, marks[some], (64, 96))), every[some])
    for size in (21, 32), (20, 31), (22, 33):
        with av.open(str(path)) as container:
            direct = [f.reformat(*size[::-1], "rgb24", interpolation="AREA").to_ndarray() for f in container.decode()]
        shrunk = np.stack(list(videos.read(source, marks, size))).astype(int)
        assert 0 < np.abs((shrunk - direct) @ (0.299, 0.587, 0.114)).mean(axis=(0, 1)).max() < 2
