"""The channels beside composition: what is unusual about speed, direction, place, and what stays."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.experience import (
    BLOCK,
    SLOWEST,
    Counts,
    Experience,
    Habits,
    Movement,
    Stills,
    direction_bins,
    speed_bins,
    thumbnail,
)
from dask_sbc.detection.faults import FAULTS, Look, picture_severities, severities
from dask_sbc.detection.observation import MOMENT_SECONDS, Observation
from dask_sbc.detection.scenery import Scenery, View, beyond, matching_gains
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import Pose, block_mean

CHANNELS = ("composition", "speed", "direction", "place", "still")
_BODY = 1.5
"""Sites over which a moving thing's value is pooled."""
_STILL_FAINT, _STILL_ABOVE_NOISE, _STILL_UNSETTLED = 0.05, 2.0, 0.3
_NEAREST_STILLS, _SHORTEST_STAY_SECONDS = 8, 4.0
_EDGE_SITES = 4
_FORBIDDEN_BITS = 8.0


class Readings(NamedTuple):
    """The channels' raw values in some time steps, in sites of the item's own picture.

    `values` is (t, channels after composition, y, x). `active` (t, y, x) says where anything is going on. `faults`
    (t, FAULTS) is their lasting severities, and `faults_nearby` the highest of those within a moment.
    """

    values: np.ndarray
    active: np.ndarray
    faults: np.ndarray
    faults_nearby: np.ndarray


def count(
    observation: Observation, steps: range, views: Sequence[View], lock: float, still_steps: Sequence[int]
) -> tuple[Counts, Stills]:
    """What some time steps of a reference show, and its stills at `still_steps`. They count for every view in sight."""
    scenery, cadence = Scenery(observation, views, lock), observation.cadence
    counts = Counts.none(len(views), [side // 2 for side in views[0].picture.shape[1:]])

    def in_sight(step: int) -> list[tuple[int, Pose]]:
        sightings = (scenery.sighting(cadence.snapshot_at(step), view) for view in range(len(views)))
        return [(one.view, one.pose) for one in sightings if one.match > lock]

    stills = []
    for step, velocities in zip(steps, observation.lasting_velocities(steps.start, steps.stop), strict=True):
        scenery.move_on(cadence.snapshot_at(step))
        y, x, speeds = _travelling(velocities)
        bins = direction_bins(velocities[:, y, x]), speed_bins(speeds)
        np.add.at(counts.moved_anywhere, bins, 1)
        for view, pose in in_sight(step):
            rows, columns = _blocks(y, x, pose, counts.moved.shape[1:3])
            np.add.at(counts.moved[view], (rows, columns, *bins), 1)
            if step % cadence.snapshot_steps == 0:
                snapshot = step // cadence.snapshot_steps
                counts.seen[view] += ~np.isnan(scenery.aligned(snapshot, view)[0, ::2, ::2])
                counts.passed[view] += _passing(scenery, snapshot, view) > 0.5
            if step in still_steps:
                stills.append((scenery.still(cadence.still_at(cadence.snapshot_at(step)), view).middle, view))
    pictures = np.array([picture for picture, _ in stills], np.float16).reshape(-1, *views[0].picture.shape)
    return counts, Stills(pictures, np.array([view for _, view in stills], np.int32))


def read(observation: Observation, steps: range, experience: Experience) -> Readings:
    """Judge some time steps. Each depends on its own surroundings alone, so any cut into runs gives the same."""
    return next(read_in_runs(observation, [steps], experience))


def read_in_runs(observation: Observation, runs: Iterable[range], experience: Experience) -> Iterator[Readings]:
    """`read` consecutive runs of time steps, and work out once what they share. Readings are large."""
    scenery, cadence, habits = (
        Scenery(observation, experience.views, experience.lock),
        observation.cadence,
        experience.habits,
    )
    looks = [Look.of(view.picture[0]) for view in experience.views]

    @cache
    def of_picture(snapshot: int) -> np.ndarray:
        sighting = scenery.best_sighting(snapshot, list(habits) or [0])
        return picture_severities(scenery, snapshot, sighting, looks[sighting.view])

    @cache
    def severity(snapshot: int) -> np.ndarray:
        return severities(scenery, snapshot, of_picture)

    @cache
    def lasting_severity(snapshot: int) -> np.ndarray:
        near = cadence.near(snapshot, cadence.in_snapshots(MOMENT_SECONDS))
        ranked = np.sort([severity(n) for n in near], axis=0)
        # One snapshot shows nothing lasting, but it is all there is of the shortest clips.
        return np.asarray(ranked[(len(near) - 1) // 2] * (len(near) > 1 or cadence.snapshots == 1))

    @lru_cache(2)
    def staying(still: int, view: int) -> np.ndarray:
        return _staying(scenery, still, view, habits[view])

    def read_run(steps: range) -> Readings:
        lasting = observation.lasting_velocities(steps.start, steps.stop)
        values = np.zeros((len(steps), len(CHANNELS) - 1, *lasting.shape[2:]), np.float32)
        active = np.ones((len(steps), *lasting.shape[2:]), np.bool_)
        faults, faults_nearby = (np.zeros((len(steps), len(FAULTS)), np.float32) for _ in range(2))
        for snapshot, run in groupby(steps, cadence.snapshot_at):
            rows = np.array(list(run)) - steps.start
            scenery.move_on(snapshot)
            faults[rows] = lasting_severity(snapshot)
            faults_nearby[rows] = np.max(
                [lasting_severity(n) for n in cadence.near(snapshot, cadence.in_snapshots(MOMENT_SECONDS))], axis=0
            )
            view, pose, match = scenery.best_sighting(snapshot, list(habits) or [0])
            in_view = view in habits and match > experience.lock
            movement = habits[view].movement if in_view else experience.movement_anywhere
            travels = lasting[rows[0] : rows[-1] + 1].any(axis=1)
            for row in rows if travels.any() else ():
                is_shared = row > rows[0] and (steps.start + row) % cadence.gap
                values[row, :2] = values[row - 1, :2] if is_shared else _moving(lasting[row], movement, pose)
            if in_view:
                passing = _passing(scenery, snapshot, view)
                values[rows, 2] = _out_of_view(blur(habits[view].distance * passing, 0.8), pose)
                # A single still can catch somebody who only pauses, so two in a row must agree.
                still = cadence.still_at(snapshot)
                before = staying(cadence.still_before(still), view)
                values[rows, 3] = _out_of_view(np.minimum(before, staying(still, view)), pose)
                active[rows] = (_out_of_view(passing, pose) > 0) | travels
        return Readings(values, active, faults, faults_nearby)

    return map(read_run, runs)


def _travelling(velocities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and speeds of the sites that travel."""
    squares = np.square(velocities).sum(axis=0)
    y, x = np.nonzero(squares > SLOWEST**2)
    return y, x, np.sqrt(squares[y, x])


def _moving(velocities: np.ndarray, movement: Movement, pose: Pose) -> np.ndarray:
    """Each site's speed as a multiple of the top speed usual there, and the bits of its direction: (2, y, x)."""
    maps = np.zeros(velocities.shape, np.float32)
    y, x, speeds = _travelling(velocities)
    if not len(y):
        return maps
    rows, columns = _blocks(y, x, pose, movement.top_speed.shape)
    maps[0, y, x] = relative = speeds / (movement.top_speed[rows, columns] + SLOWEST)
    # What hardly moves has no direction to speak of.
    bits = movement.direction_bits[rows, columns, direction_bins(velocities[:, y, x])]
    maps[1, y, x] = np.minimum(bits, _FORBIDDEN_BITS) * np.minimum(1, 2 * relative)
    return blur(maps, _BODY)


def _passing(scenery: Scenery, snapshot: int, view: int) -> np.ndarray:
    """From 0 to 1, how surely something is passing each site: the next snapshot or the last must show it nearby."""
    neighbours = [
        n for n in scenery.cadence.near(snapshot, 1) if n != snapshot and scenery.sighting(n, view).match > scenery.lock
    ]
    now = scenery.foreground(snapshot, view, still := scenery.cadence.still_at(snapshot))
    if not neighbours or not now.any():
        return np.zeros_like(now)
    then = np.max([scenery.foreground(n, view, still) for n in neighbours], axis=0)
    return np.asarray(np.minimum(now, ndimage.maximum_filter(then, min(now.shape) // 4)))


def _staying(scenery: Scenery, still: int, view: int, habits: Habits) -> np.ndarray:
    """How far what stays at each site differs from the likest of the reference's stills, in units of the noise."""
    cadence, here = scenery.cadence, scenery.still(still, view)
    if not len(habits.stills) or cadence.take_frames(still) < _SHORTEST_STAY_SECONDS * cadence.fps:
        return np.zeros_like(habits.distance)
    nearest = np.argsort(np.abs(habits.thumbnails - thumbnail(here.middle)).sum(axis=1), kind="stable")
    differences = []
    for known in [*habits.stills[nearest[:_NEAREST_STILLS]], *(picture for picture, _ in habits.accepted)]:
        gains = matching_gains(here.middle, known)
        come, gone = (
            beyond(here.nearly_all, [known] * 2, gains),
            beyond([known] * 2, here.nearly_all, gains[::-1].copy()),
        )
        differences.append(np.maximum(come, gone))
    own, accepted = np.split(blur(block_mean(np.array(differences)), 1.0), [len(differences) - len(habits.accepted)])
    difference = own.min(axis=0)
    # A change of light alters much of the picture a little, and so raises the bar for all of it.
    noise = _STILL_FAINT + _STILL_ABOVE_NOISE * np.quantile(difference, 0.9) + _STILL_UNSETTLED * habits.unsettled
    for other, (_, place) in zip(accepted, habits.accepted, strict=True):
        np.minimum(difference, other, out=difference, where=place)
    # What the picture's edge cuts off cannot be judged.
    inward = np.minimum.outer(*(np.minimum(np.arange(1, n + 1), np.arange(n, 0, -1)) for n in difference.shape))
    return np.asarray(difference / noise * ~here.captions * np.minimum(1, inward / _EDGE_SITES))


def _blocks(y: np.ndarray, x: np.ndarray, pose: Pose, blocks: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The view's blocks at these sites of a picture that has this pose in it."""
    rows, columns = ((at - round(shift / 2)) // BLOCK for at, shift in ((y, pose.y), (x, pose.x)))
    return rows.clip(0, blocks[0] - 1), columns.clip(0, blocks[1] - 1)


def _out_of_view(sites: np.ndarray, pose: Pose) -> np.ndarray:
    """A map of a view's sites, moved to where they lie in a picture that has this pose."""
    shift = round(pose.y / 2), round(pose.x / 2)
    return np.asarray(ndimage.shift(sites, shift, order=0)) if any(shift) else sites
