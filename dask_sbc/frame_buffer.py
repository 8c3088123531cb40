"""Random access to the frames of a clip, which decodes few of them while few are asked for."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np


class FrameBuffer:
    """The frames with these ascending `numbers`. They are read in order, and kept until they are dropped.

    `read` yields those at some positions in `numbers`. Once only `certain` ones have been asked for over `patience`
    frames, the buffer skims: from the next of the `key_frames` on, it reads no others. Asking for one of those makes it
    go back. Both are masks over `numbers`. They decide only the cost: any frame can be asked for at any time.
    """

    def __init__(
        self,
        read: Callable[[np.ndarray], Iterator[np.ndarray]],
        numbers: np.ndarray,
        certain: np.ndarray | bool = True,
        key_frames: np.ndarray | bool = False,
        patience: int = 96,
    ) -> None:
        self._patience = patience
        self._read, self._numbers, self._is_certain = read, numbers, np.broadcast_to(certain, numbers.shape)
        self._certain = set(numbers[self._is_certain].tolist())
        self._key_frames = set(numbers[np.broadcast_to(key_frames, numbers.shape)].tolist())
        self._held: dict[int, np.ndarray] = {}
        self._first = self._last_uncertain = int(numbers[0])
        self._open(self._first, is_skimming=False)

    def __getitem__(self, number: int) -> np.ndarray:
        if is_uncertain := number not in self._certain:
            self._last_uncertain = max(self._last_uncertain, number)
        if number not in self._held and (number < self._first or (is_uncertain and self._is_skimming)):
            self._first = min(number, self._first)
            self._open(self._first, is_skimming=False)
        while number not in self._held:
            is_idle = self._upcoming[0] > self._last_uncertain + self._patience
            if is_idle and self._upcoming[0] in self._key_frames and not self._is_skimming:
                self._open(self._upcoming[0], is_skimming=True)
            read, frame = self._upcoming.popleft(), next(self._frames)
            if read >= self._first:
                self._held[read] = frame
        return self._held[number]

    def between(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The frames of this range, or of the part of it that lies within the `numbers`."""
        return map(self.__getitem__, range(max(start, self._numbers[0]), min(stop, self._numbers[-1] + 1)))

    def drop_before(self, first: int) -> None:
        self._first = max(first, self._first)
        self._held = {number: frame for number, frame in self._held.items() if number >= first}

    def _open(self, first: int, is_skimming: bool) -> None:
        wanted = (self._numbers >= first) & (self._is_certain | (not is_skimming))
        self._upcoming = deque(self._numbers[wanted].tolist())
        self._frames, self._is_skimming = self._read(np.flatnonzero(wanted)), is_skimming
