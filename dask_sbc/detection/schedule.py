"""At which time steps of an item flow is measured and snapshots are taken, and which frames those need.

A *take* is the time steps of an item from one long pause of its recorder to the next.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_SNAPSHOT_SECONDS, _GROUP_SECONDS, _MEDIAN_SECONDS, _TRAVEL_SECONDS = 0.33, 1.6, 8.0, 0.5
MOMENT_SECONDS = 1.0
"""A fault must show in most snapshots this near, and then mutes the channels for as long before and after."""
_SLOW_FPS = 15
TRACKED_FPS = 4
"""In slower footage nothing can be followed from frame to frame."""
TIME_LAPSE_FPS = 0.1
"""Each frame of footage this slow stands alone, and is made a time step: its working rate is twice its own."""
PERIOD_STEPS, STRETCH_STEPS = 32, 256
"""Rest is decided for each period. A stretch starts afresh, so that a task need read no further back than that."""


def take_around(step: int, cuts: Sequence[int], item_steps: int) -> range:
    """The take that holds a time step. `cuts` are the first steps of all takes but the first, ascending."""
    before = bisect_right(cuts, step)
    return range(cuts[before - 1] if before else 0, cuts[before] if before < len(cuts) else item_steps)


@dataclass(frozen=True)
class SamplingSchedule:
    """How often each thing is measured in an item of `frames` working frames at `fps`, `step_frames` a time step.

    `cuts` are the first time steps after its long pauses. Snapshots are compared only within a take.
    In a period at rest, the snapshot `only` stands for all, and has no neighbours. A further stretch begins at the time
    step `origin`, for a task that need not agree with the steps before it.
    """

    fps: float
    frames: int
    cuts: tuple[int, ...] = ()
    step_frames: int = 2
    only: int | None = None
    origin: int = 0

    @cached_property
    def steps(self) -> int:
        return -(-self.frames // self.step_frames)

    @cached_property
    def step_seconds(self) -> float:
        return self.step_frames / self.fps

    @cached_property
    def gap(self) -> int:
        """The frames between those that a velocity is measured from."""
        return 1 if self.fps <= _SLOW_FPS else 2

    @cached_property
    def flow_steps(self) -> int:
        """The time steps that share one measurement of the velocities."""
        return -(-2 * self.gap // self.step_frames)

    @cached_property
    def track_reach(self) -> int:
        """Over how many measurements before and after a moving thing is tracked."""
        return max(1, int(_TRAVEL_SECONDS / self.step_seconds / self.flow_steps + 0.5 + 1e-9))

    def tracked_steps(self, start: int, stop: int) -> range:
        """The measured time steps that are needed to track what moves between `start` and `stop`."""
        first, reach = start - start % self.flow_steps, self.track_reach * self.flow_steps
        return range(max(0, first - reach), min(self.steps, stop + reach), self.flow_steps)

    def measured(self, steps: range) -> range:
        """Those of the time steps at which velocities are measured."""
        return steps[-steps.start % self.flow_steps :: self.flow_steps]

    @cached_property
    def snapshot_steps(self) -> int:
        """The time steps from one snapshot to the next."""
        return max(1, round(_SNAPSHOT_SECONDS / self.step_seconds))

    @cached_property
    def snapshot_frames(self) -> int:
        return self.step_frames * self.snapshot_steps

    @cached_property
    def snapshots(self) -> int:
        return -(-self.steps // self.snapshot_steps)

    def in_snapshots(self, seconds: float) -> int:
        return max(1, round(seconds * self.fps / self.snapshot_frames))

    @cached_property
    def is_time_lapse(self) -> bool:
        return self.fps <= 2 * TIME_LAPSE_FPS

    def snapshot_at(self, step: int) -> int:
        take = self._take_at(step)
        return min(max((step + self.snapshot_steps // 2) // self.snapshot_steps, take.start), take.stop - 1)

    def take(self, snapshot: int) -> range:
        """The snapshots of this one's take."""
        return self._take_at(snapshot * self.snapshot_steps) if self.only is None else range(self.only, self.only + 1)

    def _take_at(self, step: int) -> range:
        steps = take_around(step, self.cuts, self.steps)
        return self.snapshots_in(steps.start, steps.stop)

    def snapshots_in(self, start: int, stop: int) -> range:
        """Those that are taken in the time steps from `start` to `stop`."""
        return range(-(-start // self.snapshot_steps), -(-stop // self.snapshot_steps))

    def take_frames(self, snapshot: int) -> int:
        """How many frames this snapshot's take lasts."""
        steps = take_around(snapshot * self.snapshot_steps, self.cuts, self.steps)
        return min(self.step_frames * steps.stop, self.frames) - self.step_frames * steps.start

    def near(self, snapshot: int, reach: int) -> range:
        take = self.take(snapshot)
        return range(max(take.start, snapshot - reach), min(take.stop, snapshot + reach + 1))

    def around(self, snapshot: int, reach: int) -> range:
        """Like `near`, but at a take's ends the window is moved, and not cut."""
        take = self.take(snapshot)
        first = max(take.start, min(snapshot - reach, take.stop - 1 - 2 * reach))
        return range(first, min(take.stop, first + 2 * reach + 1))

    def median_at(self, snapshot: int) -> int:
        """The centre of the median that is used for this snapshot."""
        return min(self.group_start(snapshot) + self.in_snapshots(_GROUP_SECONDS) // 2, self.take(snapshot).stop - 1)

    def group_start(self, snapshot: int) -> int:
        """The first of the snapshots that share this one's median."""
        return snapshot - (snapshot - self.take(snapshot).start) % self.in_snapshots(_GROUP_SECONDS)

    def median_before(self, centre: int) -> int:
        """The centre of the median before this one. The first of a take gives itself."""
        return self.median_at(max(self.take(centre).start, centre - self.in_snapshots(_GROUP_SECONDS)))

    def median_window(self, centre: int) -> range:
        """The snapshots of the median with this centre."""
        return self.around(centre, self.in_snapshots(_MEDIAN_SECONDS / 2))

    def period_at(self, step: int) -> range:
        first, take = step - step % PERIOD_STEPS, take_around(step, self.cuts, self.steps)
        return range(max(first, take.start), min(first + PERIOD_STEPS, take.stop))

    def stretch_start(self, step: int) -> int:
        """The first time step of this one's stretch. A take begins a new one."""
        take = take_around(step, self.cuts, self.steps)
        return max(step - step % STRETCH_STEPS, take.start, self.origin * (step >= self.origin))

    def spanning(self, steps: range) -> range:
        """The snapshots of some time steps, and one more on either side."""
        return range(self.near(self.snapshot_at(steps[0]), 1).start, self.near(self.snapshot_at(steps[-1]), 1).stop)

    def surrounding(self, steps: range) -> range:
        """The snapshots from which the channels of these time steps are computed."""
        ends = self.snapshot_at(steps[0]), self.snapshot_at(steps[-1])
        reach = 2 * self.in_snapshots(MOMENT_SECONDS) + 1
        first = min(
            self.median_window(self.median_before(self.median_at(ends[0]))).start, self.around(ends[0], reach).start
        )
        end = max(self.median_window(self.median_at(ends[1])).stop, self.around(ends[1], reach).stop)
        return range(self.group_start(first), end)

    def needs(self, start: int, stop: int) -> tuple[range, range]:
        """The time steps whose velocities, and the snapshots, on which the channels from `start` to `stop` depend."""
        around = self.surrounding(range(self.period_at(start).start, self.period_at(stop - 1).stop))
        first = min(around.start, self.spanning(range(self.stretch_start(start), stop)).start)
        followed = self.tracked_steps(start, stop)
        return range(followed.start, followed.stop), range(first, around.stop)

    def snapshots_for(self, steps: range, snapshots: range) -> np.ndarray:
        """The `snapshots`, and those that tell whether anything moves in the time steps, in order."""
        around = np.array(self.measured(steps), np.int64)[:, None] // self.snapshot_steps + np.arange(-1, 3)
        return np.union1d(np.array(snapshots, np.int64), around.clip(0, self.snapshots - 1))

    def frames_for(self, steps: range, snapshots: range) -> np.ndarray:
        """The working frames that these are measured from, in order."""
        return np.union1d(self.frames_of(steps), self.snapshot_frames * self.snapshots_for(steps, snapshots))

    def frames_of(self, steps: range) -> np.ndarray:
        """The three frames (n, 3) in the middle of each measured time step, moved inwards at an item's ends."""
        last = (self.frames - 1) // self.gap * self.gap
        middles = self.step_frames * np.array(self.measured(steps), np.int64) + (self.step_frames - 1) // 2
        middles = np.maximum(np.minimum(middles, last - self.gap), self.gap)
        return np.minimum(middles[:, None] + self.gap * np.arange(-1, 2), last)
