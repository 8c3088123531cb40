"""`count` on PETS, beside OpenCV's HOG detector, and indoors.

The kiosk is one of Intel's sample videos (CC BY 4.0). The hall is Hall and Monitor, from Maddalena and Petrosino's SBI.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pandas as pd

import dask_sbc as sbc
from benchmarks import peers
from benchmarks.timing import measure, sbc_command
from dask_sbc.flows import count as count_flow
from datasets import pets

_SLOW = 5


def accuracy(data: Path, scratch: Path) -> Iterator[str]:
    truth, counts = pets.boxes(data), sbc.count(pets.video(data), scratch / "counts", view=False)
    yield f"{pets.accuracy(counts.detections, truth)}; {len(counts.tracks)} tracks of {truth.track.nunique()}"
    corners = truth[pets.BOX].to_numpy()
    rows = np.c_[truth.frame + 1, truth.track, corners[:, :2] + 1, corners[:, 2:] - corners[:, :2]]
    np.savetxt(scratch / "truth.txt", rows, "%d,%d,%g,%g,%g,%g,1,-1,-1,-1")
    files = scratch / "truth.txt", scratch / "counts/mot/vtest.txt"
    script = Path(__file__).with_name("run_motmetrics.py")
    yield measure(peers.python("motmetrics"), script, *files, pets.MIN_OVERLAP).output.strip()


def indoors(data: Path, scratch: Path) -> Iterator[str]:
    """The stays at the kiosk are model-labelled."""
    for name, truth in {"kiosk": "14, 22, 19, 13, 27 and 12 s", "hall": "two people"}.items():
        tracks = sbc.count(data / f"counting/{name}.mp4", scratch / name, view=False).tracks
        yield f"{name}: tracks of {tracks.sort_values('first_frame').seconds.round().tolist()} s; the truth is {truth}"


def slow(data: Path, scratch: Path) -> Iterator[str]:
    with av.open(pets.video(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in list(container.decode(video=0))[::_SLOW]]
    found = sbc.count(np.stack(frames), scratch, source_fps=2, view=False).detections
    truth = pets.boxes(data)
    yield str(pets.accuracy(found.assign(frame=_SLOW * found.frame), truth, range(0, pets.FRAMES, _SLOW)))


def prototypes(data: Path, scratch: Path) -> Iterator[str]:
    for components, weights in (count_flow.COMPONENTS, "variance"), (count_flow.COMPONENTS, "uniform"), (1, "variance"):
        with mock.patch.multiple(count_flow, COMPONENTS=components, PIXEL_WEIGHTS=weights):
            found = sbc.count(pets.video(data), scratch / f"{components}{weights}", view=False).detections
        yield f"K = {components}, {weights}: {pets.accuracy(found, pets.boxes(data))}"


def hog(data: Path, scratch: Path) -> Iterator[str]:
    """The peer gets the threshold that is best on these very frames. Its window is taller than most people here."""
    truth, video = pets.boxes(data), pets.video(data)
    sbc_command("count", video, "-o", scratch / "warm")  # so that compiling is not timed
    ours = sbc_command("count", video, "-o", scratch / "timed").cpu
    yield f"ours: {pets.FRAMES / ours:.0f} frames/s, with learning and the page"
    for enlargement in 1, 2:
        usage = measure(peers.python("hog"), Path(__file__).with_name("run_hog.py"), video, enlargement)
        found = pd.read_csv(io.StringIO(usage.output), names=["frame", *pets.BOX, "weight"])
        trials = (pets.accuracy(found[found.weight > least], truth) for least in np.arange(0, 1.3, 0.2))
        best = max(trials, key=lambda trial: trial.f1)
        yield f"HOG, enlarged {enlargement}x: {best}; ours is {usage.cpu / ours:.1f}x as fast"


CASES = {"accuracy": accuracy, "indoors": indoors, "2 frames a second": slow, "prototypes": prototypes, "hog": hog}
