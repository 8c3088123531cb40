"""Groups of videos and of pictures that are copies of each other."""

import os
import shutil

import av
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw, ImageEnhance, ImageFont
from skimage import data

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.flows.archive import copies
from tests.support import synthetic
from tests.support.processes import Cluster, wait_until
from tests.support.synthetic import take

pytestmark = pytest.mark.usefixtures("client")


def members(groups):
    return [names.tolist() for _, names in groups.groupby("group").item]


def advice(groups):
    """What replaces each member, or "" if it is to be kept."""
    assert groups.keep.equals(groups.replaced_by.isna())
    return dict(zip(groups.item, groups.replaced_by.fillna(""), strict=True))


def date_alike(folder):
    for path in folder.rglob("*.*"):
        os.utime(path, (1e9, 1e9))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    for seed in range(4):
        synthetic.write_video(folder / f"{seed}.mp4", take(seed, 60))
    synthetic.write_video(folder / "0 cropped.mp4", take(0, 60)[:, 8:60, 4:80], options={"crf": "28"})
    synthetic.write_video(folder / "1 mirrored.mp4", take(1, 60)[:, :, ::-1], fps=30)
    synthetic.write_video(folder / "1 trimmed.mp4", take(1, 60)[15:])
    shutil.copy(folder / "2.mp4", folder / "2 again.mp4")
    date_alike(folder)
    return folder


GROUPS = [["0.mp4", "0 cropped.mp4"], ["1.mp4", "1 mirrored.mp4", "1 trimmed.mp4"], ["2.mp4", "2 again.mp4"]]


def test_altered_twins_are_grouped_and_other_takes_are_not(archive):
    groups, pairs = sbc.duplicates(archive, return_pairs=True)
    assert members(groups) == GROUPS and pairs.duplicate.all()
    assert groups.item[~groups.keep].tolist() == ["0 cropped.mp4", "1 trimmed.mp4", "2 again.mp4"]
    (cropped,) = pairs[pairs.item == "0 cropped.mp4"].itertuples()
    assert (cropped.x0, cropped.y0, cropped.x1, cropped.y1) == pytest.approx((4, 8, 80, 60), abs=2)
    (trimmed,) = pairs[[{*pair} == {"1.mp4", "1 trimmed.mp4"} for pair in pairs[["item", "other"]].values]].itertuples()
    assert sorted([trimmed.share, trimmed.other_share]) == pytest.approx([0.75, 1], abs=0.08)


def test_a_shared_intro_joins_no_episodes_even_if_it_is_a_file_of_its_own():
    intro = take(0, 60)
    items = {f"episode {seed}": np.concatenate([intro, take(seed, 45)]) for seed in (1, 2)}
    groups, pairs = sbc.duplicates({"intro": intro, **items}, return_pairs=True)
    assert len(groups) == 0 and len(pairs) == 3 and not pairs.duplicate.any()


def test_altered_pictures_are_grouped_and_one_with_a_defect_is_not():
    pictures = {str(seed): synthetic.image(seed, 192, 256) for seed in range(5)}
    stamped, flawed = Image.fromarray(pictures["2"]), pictures["4"].copy()
    ImageDraw.Draw(stamped).rectangle((200, 10, 245, 35), "white")
    flawed[90:104, 120:134] = 0
    altered = {
        "0 cropped": pictures["0"][30:, :200],
        "1 darker and small": (255 * (np.array(Image.fromarray(pictures["1"]).reduce(2)) / 255) ** 1.4).astype("u1"),
        "2 stamped": np.array(stamped),
        "3 mirrored": pictures["3"][:, ::-1],
        "4 flawed": flawed,
        "clip": take(0, 20),
    }
    groups, pairs = sbc.duplicates(pictures | altered, return_pairs=True)
    assert members(groups) == [[name[0], name] for name in ("0 cropped", "1 darker and small", "3 mirrored")]
    assert groups.item[~groups.keep].tolist() == ["0 cropped"]
    (stamped,) = pairs[~pairs.duplicate].itertuples()
    assert {stamped.item, stamped.other} == {"2", "2 stamped"} and stamped.relation == "patched"


@pytest.mark.parametrize("is_night", [False, True])
def test_a_burst_with_an_animal_in_a_corner_is_no_duplicate_even_through_a_crop(is_night):
    rng, scene = np.random.default_rng(0), data.grass()[:300, :400] * 1.0
    if is_night:  # the sides that the flash does not reach look like bars
        scene[:, :70] = scene[:, -70:] = 10
    empty, visited = (np.clip(scene + rng.normal(0, 1, scene.shape), 0, 255).astype("u1") for _ in range(2))
    visited[240:280, 10:60] = data.gravel()[:40, :50] // 2 + 120
    groups, pairs = sbc.duplicates({"empty": empty, "visited": visited, "crop": empty[:230]}, return_pairs=True)
    assert groups.empty and pairs.relation.tolist().count("patched") == 1


def test_the_original_video_replaces_a_compressed_and_a_slightly_trimmed_copy(tmp_path):
    frames = take(0, 100)
    original = synthetic.write_video(tmp_path / "square.mp4", frames, options={"crf": "10"})
    synthetic.write_video(tmp_path / "square (1).mp4", frames, options={"crf": "28"})
    synthetic.write_video(tmp_path / "a.mp4", frames[:95], options={"crf": "10"})
    date_alike(tmp_path)
    groups = sbc.duplicates(tmp_path)
    assert advice(groups) == {"square.mp4": "", "square (1).mp4": "square.mp4", "a.mp4": "square.mp4"}
    assert groups.loc[0, ["item", "bytes", "codec"]].tolist() == ["square.mp4", original.stat().st_size, "h264"]
    assert groups.modified[0].startswith("2001-09-0")


def save_copy(picture, path, edit):
    match edit:
        case "compressed":
            picture.save(path, "JPEG", quality=40)
        case "halved":
            picture.reduce(2).save(path, "JPEG", quality=85)
        case "enlarged" | "enlarged in blocks":
            method = Image.Resampling.BICUBIC if edit == "enlarged" else Image.Resampling.NEAREST
            picture.resize((2 * picture.width, 2 * picture.height), method).save(path, "JPEG", quality=85)
        case "converted":
            picture.save(path, "PNG")
        case "brightened":
            picture.point(lambda value: value + 20).save(path, "JPEG", quality=98)
        case "grey":
            picture.convert("L").save(path, "JPEG", quality=100)
        case "saved again later":
            picture.save(path, "JPEG", quality=100)


@pytest.mark.parametrize(
    ("edit", "replacement"),
    [
        *((edit, "photo.jpg") for edit in ("compressed", "halved")),
        *((edit, "") for edit in ("enlarged", "enlarged in blocks", "converted", "brightened", "grey")),
        ("saved again later", ""),
    ],
)
def test_an_original_picture_is_never_replaced_by_its_copy(tmp_path, edit, replacement):
    Image.fromarray(data.astronaut()[:256, 100:400]).save(tmp_path / "photo.jpg", quality=85)
    save_copy(Image.open(tmp_path / "photo.jpg"), tmp_path / "a.jpg", edit)
    date_alike(tmp_path)
    if "later" in edit:
        os.utime(tmp_path / "a.jpg", (1.1e9, 1.1e9))
    groups = sbc.duplicates(tmp_path)
    assert advice(groups) == {"photo.jpg": "", "a.jpg": replacement}
    assert groups.item[0] == "photo.jpg" or "enlarged" not in edit


def invoice(total):
    draw = ImageDraw.Draw(page := Image.new("RGB", (1240, 1754), "white"))
    draw.text((100, 100), "INVOICE", "navy", ImageFont.load_default(70))
    draw.text((500, 330), f"Total {total}", "black", ImageFont.load_default(22))
    for line in range(20):
        draw.text((100, 500 + 45 * line), f"{line}: terms apply to part {line**3}", "black", ImageFont.load_default(22))
    return page


def test_pictures_that_differ_in_one_digit_or_in_colour_are_kept(tmp_path):
    invoice(120).save(tmp_path / "invoice.jpg", quality=95)
    invoice(120).save(tmp_path / "invoice again.jpg", quality=30)
    invoice(128).save(tmp_path / "other invoice.jpg", quality=50)
    (cat := Image.fromarray(data.chelsea())).save(tmp_path / "cat.jpg", quality=95)
    ImageEnhance.Color(cat).enhance(1.4).save(tmp_path / "vivid cat.jpg", quality=70)
    date_alike(tmp_path)
    groups, pairs = sbc.duplicates(tmp_path, return_pairs=True)
    assert len(groups) == 5 and groups.item[~groups.keep].tolist() == ["invoice again.jpg"]
    assert sorted(pairs.relation) == ["altered"] * 3 + ["copy"]


def write_with_sound(path, frames, crf, *tracks, rate=16000, layout="mono"):
    with av.open(path, "w") as file:
        options = {"crf": str(crf), "x264-params": "cpu-independent=1"}
        video = file.add_stream("libx264", 25, options, height=frames.shape[1], width=frames.shape[2])
        for stream, samples in [(file.add_stream("aac", rate, layout=layout), one) for one in tracks]:
            sound = av.AudioFrame.from_ndarray(np.float32([samples] * stream.codec_context.channels), "fltp", layout)
            sound.sample_rate = rate
            file.mux([*stream.encode(sound), *stream.encode()])
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            file.mux(video.encode(frame))


@pytest.mark.parametrize(
    "master", ["same", "silent", "dubbed", "higher", "one track fewer", "mono", "cut off", "regraded"]
)
def test_a_video_is_replaced_only_by_one_with_its_sound_and_colours(tmp_path, master):
    frames, rng = take(0, 75), np.random.default_rng(0)
    words, phases = rng.uniform(0, 0.5, (2, 20)).repeat(2400, axis=1), np.arange(48000) / 5
    speech, dub = words * np.sin(phases)
    tracks = {"silent": [0 * speech], "dubbed": [dub], "higher": [words[0] * np.sin(2 * phases)]}.get(master, [speech])
    tint = np.array([16, -10, 10]) * (master == "regraded")  # of equal brightness
    write_with_sound(tmp_path / "master.mp4", np.uint8((frames + tint).clip(0, 255)), 10, *tracks)
    tracks = {"one track fewer": [speech, dub], "cut off": [np.append(speech, dub)]}.get(master, [speech])
    layout = "stereo" if master == "mono" else "mono"
    write_with_sound(tmp_path / "copy.mp4", frames[10:], 26, *(one[6400:] for one in tracks), layout=layout)
    date_alike(tmp_path)
    assert advice(sbc.duplicates(tmp_path)) == {"master.mp4": "", "copy.mp4": "master.mp4" * (master == "same")}


def test_sound_may_change_its_format(tmp_path):
    frames, hum = take(0, 100), np.sin(np.arange(96000) / 9) / 4
    write_with_sound(tmp_path / "1.ts", frames[:50], 20, hum, rate=48000, layout="stereo")
    write_with_sound(tmp_path / "2.ts", frames[50:], 20, hum[:32000])
    (tmp_path / "joined.ts").write_bytes((tmp_path / "1.ts").read_bytes() + (tmp_path / "2.ts").read_bytes())
    write_with_sound(tmp_path / "copy.mp4", frames, 24, hum[:64000])
    assert len(sbc.duplicates([tmp_path / "joined.ts", tmp_path / "copy.mp4"])) == 2


def test_a_link_is_no_duplicate_and_a_copy_in_a_bin_never_replaces_the_live_file(tmp_path):
    live = synthetic.write_image(tmp_path / "nas/photos/b.png", synthetic.image(0))
    (tmp_path / "nas/latest").symlink_to("photos")
    (tmp_path / "nas/a.png").symlink_to(live)
    os.link(live, tmp_path / "nas/photos/hard.png")
    assert sbc.duplicates(tmp_path / "nas").empty
    (tmp_path / "nas/outside.png").symlink_to(shutil.copy(live, tmp_path))
    for folder in "#recycle", "@Recently-Snapshot":
        (tmp_path / "nas" / folder).mkdir()
        os.utime(shutil.copy(live, tmp_path / "nas" / folder), (1e9, 1e9))
    groups = sbc.duplicates(tmp_path / "nas")
    assert groups.item[0] == "photos/b.png" and groups.keep.tolist() == [True, False, False, False]


def test_drawings_on_transparency_and_equal_tiny_pictures_are_grouped(tmp_path):
    for seed in range(2):
        drawing, rng = Image.new("RGBA", (256, 256)), np.random.default_rng(seed)
        ImageDraw.Draw(drawing).line(rng.integers(0, 256, 40).tolist(), "black", 4)
        drawing.save(tmp_path / f"drawing {seed}.png")
    drawing.reduce(2).save(tmp_path / "drawing 1 small.png")
    for side in 8, 32:
        icon = synthetic.image(side, 64, 64)[:side, :side].copy()
        for suffix in "png", "bmp":
            Image.fromarray(icon).save(tmp_path / f"icon {side}.{suffix}")
        icon[2:5, 2:5] = 0
        Image.fromarray(icon).save(tmp_path / f"other icon {side}.png")
    assert sorted(map(sorted, members(sbc.duplicates(tmp_path)))) == [
        ["drawing 1 small.png", "drawing 1.png"],
        *([f"icon {side}.bmp", f"icon {side}.png"] for side in (32, 8)),
    ]


def test_raw_videos_that_agree_at_their_start_middle_and_end_are_not_identical(tmp_path):
    one, other = take(0, 200), take(0, 200)
    other[32:96], other[132:168] = take(1, 64), take(2, 36)
    for name, frames in ("a.avi", one), ("b.avi", other):
        synthetic.write_video(tmp_path / name, frames, codec="rawvideo")
    groups, pairs = sbc.duplicates(tmp_path, return_pairs=True)
    assert groups.empty and pairs.share.max() < 0.6


def test_a_cached_file_that_has_gone_replaces_nothing(tmp_path):
    for name in "a.png", "b.png":
        synthetic.write_image(tmp_path / "in" / name, synthetic.image(0))
    reference = sbc.fit(tmp_path / "in", tmp_path / "ref")
    assert advice(sbc.duplicates(reference, cache=tmp_path / "cache")) == {"a.png": "", "b.png": "a.png"}
    (tmp_path / "in/a.png").unlink()
    groups = sbc.duplicates(reference, cache=tmp_path / "cache")
    assert groups.empty and list(groups.attrs["failed"]) == ["a.png"]


def test_a_fitted_reference_stands_for_its_files(archive, tmp_path):
    shutil.copytree(archive, tmp_path / "archive", ignore=shutil.ignore_patterns("[12]*"))
    reference = sbc.fit(tmp_path / "archive", tmp_path / "ref")
    (tmp_path / "archive/3.mp4").unlink()
    groups = sbc.duplicates(reference)
    assert members(groups) == GROUPS[:1] and list(groups.attrs["failed"]) == ["3.mp4"]


def test_the_command_gives_a_plain_answer_for_one_item_and_names_a_broken_one(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = CliRunner().invoke(main, ["duplicates", str(archive / "0.mp4"), "-o", "one.csv"], catch_exceptions=False)
    assert ran.exit_code == 0 and "no duplicates" in ran.stdout.lower()
    assert list(pd.read_csv("one.csv"))[:2] == ["item", "group"]
    (tmp_path / "broken.mp4").write_text("no video")
    sources = [str(path) for path in archive.glob("0*")]
    ran = CliRunner().invoke(main, ["duplicates", *sources, "broken.mp4", "-o", "two.csv"], catch_exceptions=False)
    assert ran.exit_code == 1 and "broken.mp4" in ran.stderr
    assert len(pd.read_csv("two.csv")) == 2 and len(pd.read_csv("two_pairs.csv")) == 1
    assert not list(tmp_path.glob("dask-sbc-*"))


@pytest.mark.parametrize("command", ["duplicates", "cluster"])
def test_a_fitted_reference_is_taken_alone_and_refused_among_other_sources(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["old/a.png", "old/b.png", "other/c.png"]):
        synthetic.write_image(tmp_path / name, synthetic.image(seed))
    sbc.fit("old", "ref.zarr")
    ran = CliRunner().invoke(main, [command, "ref.zarr", "other", "-o", "x.csv", "--no-view"])
    assert ran.exit_code == 2 and "ref.zarr: is a fitted reference, and cannot join other sources" in ran.stderr
    assert CliRunner().invoke(main, [command, "ref.zarr", "-o", "x.csv", "--no-view"]).exit_code == 0


def test_what_the_fit_of_a_reference_left_out_is_reported_as_not_searched(tmp_path):
    synthetic.write_image(tmp_path / "old/a.png", synthetic.image(0))
    (tmp_path / "old/b.png").write_bytes(b"no picture")
    assert list(sbc.duplicates(sbc.fit(tmp_path / "old", tmp_path / "ref")).attrs["failed"]) == ["b.png"]


def test_identical_files_that_cannot_be_decoded_all_fail(tmp_path):
    whole = synthetic.write_image(tmp_path / "good.png", synthetic.image(0)).read_bytes()
    for name in "a.png", "b.png":
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    groups = sbc.duplicates(tmp_path)
    assert groups.empty and sorted(groups.attrs["failed"]) == ["a.png", "b.png"]


def hold_the_fourth_search():
    calls, find = [], copies.find_copies
    copies.find_copies = lambda *a: calls.append(1) or (wait_until(lambda: len(calls) < 4) and find(*a))


def test_a_killed_run_resumes_with_what_it_had_searched(archive, tmp_path, monkeypatch):
    command = "duplicates", str(archive), "-o", str(tmp_path / "groups.csv"), "--no-view"
    with Cluster(tmp_path / "cluster", {}, prepare=hold_the_fourth_search) as cluster:
        cluster.command(*command)
        wait_until(lambda: len(list(tmp_path.glob("dask-sbc-*/indexes/*/findings/*/*.json"))) == 3)
    calls, find = [], copies.find_copies
    monkeypatch.setattr(copies, "find_copies", lambda *a: calls.append(1) or find(*a))
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    assert members(pd.read_csv(tmp_path / "groups.csv")) == GROUPS and len(calls) == 7 - 3
