"""Footage that a reference keeps whole is decoded once, and gives the reference that its sources would."""

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.engine import camera_fit, fit
from dask_sbc.media import videos
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import reclaim
from tests.support import street, synthetic
from tests.support.stores import content

pytestmark = pytest.mark.usefixtures("client")
CLOCK = {"name_time": "%Y-%m-%d_%H%M", "time_zone": "UTC"}
FRAMES = 2 * 257  # which leaves the second stretch one time step, and no snapshot


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """One clip that rests and wakes, at a rate whose snapshots do not divide a stretch, and one with a clock time."""
    folder = tmp_path_factory.mktemp("clips")
    busy = street.street(0, 12, wind=False)
    resting = street.filmed(busy[np.clip(np.arange(FRAMES) - 300, 0, len(busy) - 1)], noise=1)
    synthetic.write_video(folder / "resting.mp4", resting, fps=30, options={"crf": "12"})
    synthetic.write_video(folder / "2024-05-01_1200.mp4", street.filmed(busy), fps=30)
    return folder


@pytest.fixture
def decoded(monkeypatch):
    """The frames that have been read so far."""
    read, frames = videos.read, []
    monkeypatch.setattr(videos, "read", lambda *given: (frames.append(one) or one for one in read(*given)))
    return frames


def interrupt_fit(clips, output, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(camera_fit.CameraFit, "calibrate", lambda *_: 1 / 0)
        sbc.fit(clips, output)


def test_a_fit_reads_its_frames_once_beside_the_sample_for_the_model(clips, tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(fit, "sample_windows", lambda *_: [(0, 0, 6), (1, 160, 166)])
    sbc.fit(clips, tmp_path / "ref", max_size="none")
    assert FRAMES + 120 <= len(decoded) < 1.1 * (FRAMES + 120)
    assert not (tmp_path / "ref/decoded").exists()


@pytest.mark.parametrize("options", [{"mirror": True}, {"max_size": "none", **CLOCK}])
def test_decoding_once_changes_no_byte_of_the_reference(clips, tmp_path, decoded, monkeypatch, options):
    sbc.fit(clips, tmp_path / "once", **options)
    once = len(decoded)
    monkeypatch.setattr(fit, "decode_once", lambda *_: {})
    sbc.fit(clips, tmp_path / "direct", **options)
    assert len(decoded) - once > 1.5 * once
    assert content(tmp_path / "once") == content(tmp_path / "direct")


def test_what_an_interrupted_fit_has_decoded_is_used_again_or_reclaimed(clips, tmp_path, decoded, monkeypatch):
    interrupt_fit(clips, tmp_path / "ref", monkeypatch)
    reclaim(Folder.at(tmp_path / "ref"))
    assert not list(tmp_path.glob("ref/decoded/*"))
    interrupt_fit(clips, tmp_path / "ref", monkeypatch)
    decoded.clear()
    sbc.fit(clips, tmp_path / "ref")
    assert not decoded


@pytest.mark.parametrize("overwrite", [False, True])
def test_damage_to_what_was_decoded_does_not_outlast_one_fit(clips, tmp_path, monkeypatch, overwrite):
    interrupt_fit(clips, tmp_path / "ref", monkeypatch)
    for chunk in tmp_path.glob("ref/decoded/*/velocities/c.*"):
        chunk.unlink()
    if not overwrite:
        with pytest.raises(sbc.SbcError, match="velocities: cannot be read"):
            sbc.fit(clips, tmp_path / "ref")
    assert sbc.fit(clips, tmp_path / "ref", overwrite=overwrite).threshold
