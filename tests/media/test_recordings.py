"""What recorders really write: damage, joins, raw streams and odd headers."""

import logging
import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.media import videos
from tests.support import naive, synthetic
from tests.support.reading import footage_at, read

CLIP = synthetic.clip(0, 60, 64, 96)


def packets_of(path):
    with av.open(str(path)) as container:
        return [(packet.pos, bytes(packet), packet.is_keyframe) for packet in container.demux() if packet.size]


def blank(path, start, length):
    data = bytearray(path.read_bytes())
    data[start : start + length] = bytes(length)
    path.write_bytes(data)


def blank_frame(path, number):
    position, payload, _ = packets_of(path)[number]
    blank(path, path.read_bytes().index(payload, position), len(payload))


def jpegs(tmp_path, frames=CLIP[:10]):
    return [synthetic.write_image(tmp_path / "frame.jpg", frame).read_bytes() for frame in frames]


def every_stretch(path):
    """All the frames, after checking that they are the same wherever reading starts."""
    source, probe, *_ = footage_at(path)
    marks = probe.marks[np.arange(probe.frames)]
    whole = np.stack(list(videos.read(source, marks, probe.size)))
    for start in range(0, probe.frames, 3):
        stretch = list(videos.read(source, marks[start : start + 5], probe.size))
        np.testing.assert_array_equal(stretch, whole[start : start + 5], err_msg=str(start))
    return whole


@pytest.mark.parametrize("number", [0, 24, 29, 59], ids=["first", "key", "middle", "last"])
@pytest.mark.parametrize(
    ("suffix", "codec"), [("mp4", "libx264"), ("mkv", "libx264"), ("avi", "mjpeg"), ("webm", "libvpx-vp9")]
)
def test_a_blank_frame_is_skipped_and_reported(tmp_path, suffix, codec, number):
    options = {"bf": "0", "strict": "-1"} if codec == "mjpeg" else {}
    path = synthetic.write_video(tmp_path / f"a.{suffix}", CLIP, codec=codec, options=options)
    intact = naive.decode_whole(path)
    assert footage_at(path).probe.loss == ""
    blank_frame(path, number)
    probe, frames = footage_at(path).probe, every_stretch(path)
    assert 52 <= probe.frames < 60
    assert " lost" in probe.loss
    if number in (24, 29):
        assert f"{60 - probe.frames} frame" in probe.loss
        assert probe.times[-2] == pytest.approx(59 / 25)
        np.testing.assert_array_equal(frames[-16:], intact[-16:])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv"])
def test_a_blank_block_of_the_disk_keeps_later_times_true(tmp_path, suffix):
    clip = synthetic.clip(0, 150, 64, 96)
    path = synthetic.write_video(tmp_path / f"a.{suffix}", clip, options={"bf": "0"})
    intact = naive.decode_whole(path)
    blank(path, path.stat().st_size // 2, 4096)
    probe, frames = footage_at(path).probe, every_stretch(path)
    assert 110 < probe.frames < 150
    assert f"{150 - probe.frames} frames" in probe.loss
    assert probe.times[-2] == pytest.approx(149 / 25)
    np.testing.assert_array_equal(frames[-16:], intact[-16:])


@pytest.mark.parametrize("key", [1, 3, 5])
def test_a_lost_datagram_keeps_later_times_true(tmp_path, key):
    path = synthetic.write_video(tmp_path / "a.ts", CLIP)
    start, data = [position for position, _, is_key in packets_of(path) if is_key][key], path.read_bytes()
    path.write_bytes(data[:start] + data[start + 1316 :])
    probe = footage_at(path).probe
    assert len(every_stretch(path)) == probe.frames < 60
    assert probe.times[-2] == pytest.approx(59 / 25)
    assert f"{60 - probe.frames} frame" in probe.loss


def test_a_loss_is_in_the_message_also_by_way_of_a_corpus(tmp_path, client, caplog):
    blank_frame(path := synthetic.write_video(tmp_path / "a.mp4", CLIP, options={"bf": "0"}), 31)
    for number, source in enumerate([path, sbc.ingest(path, tmp_path / "corpus")]):
        (row,) = sbc.score(source, None, tmp_path / f"results{number}").summary.itertuples()
        assert (row.status, row.message) == ("ok", "is damaged, first at 1.2 s: 1 frame (0.04 s) lost")
    assert "a.mp4: is damaged" in caplog.text


JOINS = {
    "the clock steps back by a second": {"output_ts_offset": "99"},
    "the clock steps back by minutes": {"output_ts_offset": "0"},
    "the PID changes": {"mpegts_start_pid": "300"},
    "the programme changes": {"mpegts_start_pid": "300", "mpegts_pmt_start_pid": "500", "mpegts_service_id": "7"},
}


@pytest.mark.parametrize("join", JOINS)
def test_transport_streams_end_to_end(tmp_path, join):
    usual = {"output_ts_offset": "100"}
    parts = [
        synthetic.write_video(tmp_path / f"{number}.ts", CLIP[20 * number :][:20], container_options=muxing)
        for number, muxing in enumerate([usual, usual | JOINS[join], usual])
    ]
    parts = parts[:2] if "clock" in join else parts  # to come back, it would jump ahead
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    np.testing.assert_array_equal(every_stretch(path), np.concatenate([naive.decode_whole(part) for part in parts]))
    probe = footage_at(path).probe
    np.testing.assert_allclose(probe.times[:41], np.arange(41) / 25, atol=1e-6)
    assert probe.loss == ""


def test_a_clock_that_wraps_goes_on(tmp_path):
    muxing = {"output_ts_offset": str(2**33 / 90_000 - 1)}
    path = synthetic.write_video(tmp_path / "a.ts", CLIP, container_options=muxing)
    np.testing.assert_allclose(footage_at(path).probe.times, np.arange(61) / 25, atol=1e-6)


def test_a_second_camera_in_a_transport_stream_is_not_joined_on(tmp_path):
    with av.open(str(path := tmp_path / "two.ts"), "w") as container:
        streams = [container.add_stream("mpeg2video", 25, width=96, height=64) for _ in range(2)]
        for stream, frames in zip(streams, (CLIP[:20], CLIP), strict=True):
            for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
                container.mux(stream.encode(frame))
    assert footage_at(path).probe.frames == 20


@pytest.mark.parametrize("edits", [[(0, 10), (20, 15)], [(3, 10), (13, 9)], [(30, 12), (5, 9)]], ids=str)
def test_an_mp4_with_two_edits_shows_each_frame_once(tmp_path, edits):
    path = synthetic.write_video(tmp_path / "a.mp4", CLIP)
    intact, data = naive.decode_whole(path), bytearray(path.read_bytes())
    at = data.rindex(b"elst")
    (lead,), tick = struct.unpack_from(">i", data, at + 16), 512
    entries = b"".join(struct.pack(">IiI", 40 * count, lead + tick * first, 1 << 16) for first, count in edits)
    data[at + 8 : at + 24] = struct.pack(">I", 2) + entries
    for box in (b"elst", b"edts", b"trak", b"moov"):
        start = data.rindex(box) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + 12)
    path.write_bytes(data)
    shown = np.concatenate([intact[first : first + count] for first, count in edits])
    np.testing.assert_array_equal(every_stretch(path), shown)
    np.testing.assert_allclose(footage_at(path).probe.times, np.arange(len(shown) + 1) / 25, atol=2e-3)


SENT = {
    "end to end": (b"", lambda jpeg: jpeg),
    "padded": (b"", lambda jpeg: jpeg + bytes(-len(jpeg) % 512)),
    "multipart": (
        b"",
        lambda jpeg: b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg),
    ),
    "with the response's headers": (
        b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n",
        lambda jpeg: b"--b\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n" % jpeg,
    ),
    "begun within a frame": (bytes(range(200)), lambda jpeg: jpeg),
}


@pytest.mark.parametrize("form", SENT)
def test_mjpeg_as_cameras_send_it(tmp_path, form):
    start, wrap = SENT[form]
    (path := tmp_path / "camera.mjpg").write_bytes(start + b"".join(map(wrap, jpegs(tmp_path))))
    assert np.abs(every_stretch(path).astype(int) - CLIP[:10]).mean(axis=(1, 2, 3)).max() < 12
    assert footage_at(path).probe.loss == ""

    path.write_bytes(path.read_bytes()[:-900])
    probe = footage_at(path).probe
    assert (probe.frames, probe.loss) == (9, "is damaged: 1 frame (0.04 s) lost")


@pytest.mark.parametrize(("suffix", "codec"), [("mjpeg", None), ("h264", "libx264"), ("m2v", "mpeg2video")])
def test_a_raw_stream_takes_its_rate_from_the_user(tmp_path, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    if codec:
        synthetic.write_video(path, CLIP[:10], 25, codec)
    else:
        path.write_bytes(b"".join(jpegs(tmp_path)))
    told, untold = footage_at(path, source_fps=10).probe, footage_at(path).probe
    np.testing.assert_allclose(told.times, np.arange(11) / 10)
    np.testing.assert_allclose(untold.times, np.arange(11) / 25)
    assert told.warning is None
    assert untold.warning is None if codec else "25 frames/s" in untold.warning and "--source-fps" in untold.warning


def test_a_file_with_a_clock_keeps_it(tmp_path):
    path = synthetic.write_video(tmp_path / "a.ts", CLIP[:10])
    assert footage_at(path, source_fps=10).probe.times[-1] == pytest.approx(0.4)


def write_avi(file, held=0):
    with av.open(file, "w", "avi") as container:
        stream = container.add_stream("mpeg4", 25, width=96, height=64)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in CLIP[:20]), None]:
            container.mux(stream.encode(frame))
        for tick in range(20, 20 + held):
            empty = av.Packet(b"")
            empty.stream, empty.pts, empty.dts, empty.time_base = stream, tick, tick, stream.time_base
            container.mux(empty)


def test_an_avi_whose_last_frame_is_held(tmp_path):
    write_avi(str(path := tmp_path / "a.avi"), held=30)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 50
    assert len(read(path)) == 20


def test_an_avi_that_was_written_to_a_pipe(tmp_path):
    with (path := tmp_path / "a.avi").open("wb") as file:
        write_avi(SimpleNamespace(write=file.write))
    assert len(read(path)) == 20


def test_an_avi_that_ends_in_zeros_is_cut_short(tmp_path):
    write_avi(str(path := tmp_path / "a.avi"))
    blank(path, start := packets_of(path)[10][0] - 8, path.stat().st_size - start)
    with pytest.raises(sbc.SbcError, match="cut short"):
        footage_at(path)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("m2v", "mpeg2video"), ("m2t", "libx264"), ("ivf", "libvpx-vp9"), ("nut", "ffv1")]
)
def test_a_folder_offers_its_streams_and_counts_the_other_files(tmp_path, caplog, suffix, codec):
    synthetic.write_video(tmp_path / f"a.{suffix}", CLIP[:5], codec=codec)
    for name in ("a.txt", "b.TXT", "c.idx", "notes", ".hidden"):
        (tmp_path / name).touch()
    with caplog.at_level(logging.INFO, "dask_sbc"):
        assert len(read(tmp_path)) == 5
    assert caplog.messages == [f"{tmp_path}: passed over 4 files: 2 .txt, 1 .idx, 1 without a suffix"]
