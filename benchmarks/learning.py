"""Learning a camera from unsorted footage: days of it, incidents in it, and a bound on its size."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import dask_sbc as sbc
from benchmarks.timing import sbc_command
from datasets import scenes, weeks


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
    sbc.fit(days[: weeks.SITE_REFERENCE_FILES], scratch / "ref", **weeks.CLOCK)
    for day in days[weeks.SITE_REFERENCE_FILES :]:
        events = sbc.score(day, scratch / "ref", scratch / "results", learn=True, **weeks.CLOCK).events
    cabins = events["item"].str.startswith(weeks.CABINS_GO).sum()
    yield f"{len(events)} events, {(events.fault != '').sum()} of them camera faults, {cabins} on the day the cabins go"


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


CASES = {
    "river": river,
    "building site": building_site,
    "tunnel": tunnel,
    "lake": lake,
    "tainted": tainted,
    "learned incidents": learned_incidents,
}
