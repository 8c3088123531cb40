"""Learning a camera from unsorted footage: days of it, incidents in it, and a bound on its size."""

import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np

import dask_sbc as sbc
from benchmarks.timing import sbc_command
from benchmarks.workloads import encoded, spliced
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import FittedReference, fitted_of
from datasets import scenes, weeks
from tests.support import street


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def river(data: Path, scratch: Path) -> Iterator[str]:
    normal, queries = weeks.river(data)
    reference = sbc.fit(normal, scratch / "ref", **weeks.CLOCK)
    events = sbc.score(queries, reference, scratch / "results", **weeks.CLOCK).events
    days = events["item"].str[:8]
    tents = days.isin(weeks.TENT_DAYS)
    found, others = days[tents & (events.fault == "")], set(days[~tents]) - {weeks.BLACK_FRAME_DAY}
    yield f"{found.nunique()} of 5 tent days, with {tents.sum()} events; {len(others)} other days with an event"
    yield f"the reference has {megabytes(scratch / 'ref'):.0f} MB, and names {', '.join(reference.outliers)}"


def building_site(data: Path, scratch: Path) -> Iterator[str]:
    days = weeks.files(data, "building_site")
    blind = [fitted_of(sbc.fit(days[: weeks.SITE_REFERENCE_FILES], scratch / "ref", **weeks.CLOCK)).blind_share()]
    for day in days[weeks.SITE_REFERENCE_FILES :]:
        events = sbc.score(day, scratch / "ref", scratch / "results", learn=True, **weeks.CLOCK).events
        blind.append(FittedReference.read(Folder.at(scratch / "ref")).blind_share())
    cabins = events["item"].str.startswith(weeks.CABINS_GO).sum()
    yield f"{len(events)} events, {(events.fault != '').sum()} of them camera faults, {cabins} on the day the cabins go"
    yield f"blind in {blind[0]:.0%} of the picture at first, {max(blind):.0%} at worst, and {blind[-1]:.0%} at last"


def tunnel(data: Path, scratch: Path) -> Iterator[str]:
    reference = sbc.fit(data / "incidents/tunnel/reference", scratch / "ref")
    results = sbc.score(weeks.files(data, "tunnel"), reference, scratch / "results", **weeks.CLOCK)
    found = [
        any(len(results[name].events) for name in results if time in name)
        for time in (weeks.VAN_LEAVES, weeks.VAN_RETURNS)
    ]
    yield f"{sum(found)} of 2 found, in {len(results.events)} events"


def lake(data: Path, scratch: Path) -> Iterator[str]:
    days = weeks.files(data, "lake")
    sbc_command("fit", *days[:3], "-o", scratch / "compiled")  # compiling kernels has a higher peak
    few, many = (
        sbc_command("fit", *days[:count], "-o", scratch / str(count), "--max-size", "30MB") for count in (3, 30)
    )
    yield f"30 days take {megabytes(scratch / '30'):.0f} MB, and {many.megabytes / few.megabytes:.2f}x the memory of 3"


def tainted(data: Path, scratch: Path) -> Iterator[str]:
    """The street's reference with each of its incident clips in turn."""
    street, outcomes = scenes.load(data)["street"], {}
    for clip in (clip for clip in street.queries if street.labels[clip.name].expect == scenes.INCIDENT):
        reference = sbc.fit([*street.reference, clip], scratch / clip.stem)
        events = sbc.score(clip, reference, scratch / f"{clip.stem}-results").events
        is_found = scenes.is_right(events, street.labels[clip.name])
        outcomes[clip.stem] = "found" if is_found else "named" if clip.name in reference.outliers else "LOST"
    yield ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items())


def learned_incidents(data: Path, scratch: Path) -> Iterator[str]:
    """A short reference learns a clip a day: its camera's quiet ones, and two incidents on the second and fourth."""
    cameras = scenes.load(data) | scenes.load(data, "incidents")
    for name in "street", "bedroom", "lobby":
        camera, folder = cameras[name], scratch / name
        quiet, incidents = (
            [clip for clip in camera.queries if camera.labels[clip.name].expect == sort]
            for sort in (scenes.QUIET, scenes.INCIDENT)
        )
        reference = sbc.fit(camera.reference, folder / "ref").url
        before = sbc.score(incidents[2:], reference, folder / "before")
        for day, clip in enumerate([quiet[0], incidents[0], quiet[1], incidents[1], *quiet[2:]], 1):
            dated = shutil.copy2(clip, folder / f"202603{day:02}-120000.mp4")
            sbc.score(dated, reference, folder / "days", learn=True, **weeks.CLOCK)
        after = sbc.score(incidents[2:], reference, folder / "after")
        found = [
            sum(scenes.is_right(one.events, camera.labels[item]) for item, one in results.items())
            for results in (before, after)
        ]
        yield f"{name}: of {len(incidents) - 2} other incidents, {found[0]} are found before and {found[1]} after"


def back_door(_: Path, scratch: Path) -> Iterator[str]:
    """Four made-up days at 5 frames/s, in which about eight people a day walk along the lane in working hours."""
    rng, seeds = np.random.default_rng(1), count()

    def clip(*things: street.Thing) -> Path:
        with patch.object(street, "walkers", lambda *_: []):
            frames = street.filmed(street.street(seed := next(seeds), 12, *things, wind=False), seed)
        return encoded(frames[::2], scratch / f"clips/{seed}.mp4", 5)

    def walker(y: int = street.LANE, pace: float = 1) -> street.Thing:
        speed = pace * street.PACE * rng.uniform(0.85, 1.15)
        return street.walker(0.5, y + rng.integers(-3, 4), speed, int(rng.integers(999)))

    empty = [clip() for _ in range(4)]
    for day, hour in np.ndindex(4, 24):
        clips = [empty[number] for number in rng.integers(len(empty), size=300)]
        if 8 <= hour < 20 and rng.random() < 2 / 3:
            clips[rng.integers(len(clips))] = clip(walker())
        spliced(clips, scratch / f"days/2026030{day + 1}-{hour:02}0000.mp4", 3600, 5)
    things = {f"{hour:02}0000 ordinary {n}": walker() for hour in range(9, 19) for n in range(2)} | {
        "020000 at night": walker(),
        "120000 on the lawn": walker(y=8),
        "120000 running": walker(pace=3),
        "120000 the other way": walker(pace=-1),
        "120000 a cart": street.Thing(street.LANE, -24, street.PACE, 0.5, size=(14, 24), look=7),
        "120000 a bag": street.Thing(70, 50, start=2, size=(10, 10)),
    }
    for name, thing in things.items():
        spliced([*empty[:2], clip(thing), empty[2]], scratch / f"new/20260305-{name}.mp4", 48, 5)
    sbc_command("fit", scratch / "days", "-o", scratch / "ref", "--name-time", "%Y%m%d-%H%M%S", "--time-zone", "UTC")
    events = sbc.score(scratch / "new", scratch / "ref", scratch / "results", **weeks.CLOCK).events
    found = {f"{item[16:-4]} ({kind})" for item, kind in zip(events["item"], events.kind, strict=True)}
    yield f"of 20 ordinary walkers and 6 incidents, events for: {', '.join(sorted(found))}"


CASES = {
    "river": river,
    "building site": building_site,
    "tunnel": tunnel,
    "lake": lake,
    "tainted": tainted,
    "learned incidents": learned_incidents,
    "back door": back_door,
}
