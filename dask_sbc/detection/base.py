"""The interface of a channel: one kind of irregularity, learned from the reference and scored clip by clip."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from dask_sbc.detection.events import MOVING, LinkingRule
from dask_sbc.detection.tails import ExponentialTail, TailPrior

Arrays = dict[str, np.ndarray]
Clip = TypeVar("Clip")
T = TypeVar("T")


class Picture(NamedTuple):
    """What a channel of pictures is given.

    Attributes
    ----------
    cells : ndarray
        Its descriptors, (y, x, dimensions) of uint8.
    pretrained : ndarray or None
        The irregularity (y, x) of its composition from a network's features, if the reference has a network.
    usual_grid : tuple or None
        While the reference is learned, the median shape (y, x) in cells of its pictures.
    """

    cells: np.ndarray
    pretrained: np.ndarray | None = None
    usual_grid: tuple[int, int] | None = None


class ChannelState(NamedTuple):
    """All that is stored of a channel.

    The arrays in `rows` have one length. `rows["fold"]` says which part of the reference each row was learned from, so
    that a part can be held out. `parameters` are fitted once, to all rows.
    """

    rows: Arrays
    parameters: Arrays


def concatenate(parts: Iterable[Arrays]) -> Arrays:
    """The rows of all parts, of which some may be empty."""
    filled = [rows for rows in parts if rows]
    return {name: np.concatenate([rows[name] for rows in filled]) for name in filled[0]} if filled else {}


class Learner(Generic[Clip]):
    """A model whose state is learned from clips in separate tasks, and merged."""

    name: ClassVar[str]

    def __init__(self, state: ChannelState) -> None:
        self.state = state
        self._cache: dict[tuple[Any, ...], Any] = {}

    def cached(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function of the state, such as a table for one view, and keep its result as long as the model."""
        if (key := (function.__qualname__, *arguments)) not in self._cache:  # a bound method would make a cycle
            self._cache[key] = function(*arguments)
        return self._cache[key]

    @classmethod
    def learn(cls, clip: Clip) -> Arrays:
        """The rows that one clip of the reference adds to the state, if any."""
        return {}

    @classmethod
    def merge(cls, first: Arrays, second: Arrays) -> Arrays:
        """Join the rows of two parts of one fold. By default all are kept."""
        return concatenate([first, second])

    @classmethod
    def in_fold(cls, rows: Arrays, fold: int) -> Arrays:
        """Label rows with their fold."""
        return rows and rows | {"fold": np.full(len(next(iter(rows.values()))), fold)}

    @classmethod
    def join(cls, first: Arrays, second: Arrays) -> Arrays:
        """Join labelled rows, and `merge` those of a fold that both have."""
        shared = np.intersect1d(first.get("fold", []), second.get("fold", [])).tolist()
        parts = [{name: v[~np.isin(rows["fold"], shared)] for name, v in rows.items()} for rows in (first, second)]
        for fold in shared:
            ours, theirs = ({n: v[r["fold"] == fold] for n, v in r.items() if n != "fold"} for r in (first, second))
            parts.insert(-1, cls.in_fold(cls.merge(ours, theirs), fold))
        return concatenate(parts)

    @classmethod
    def renumber(cls, rows: Arrays, numbers: np.ndarray) -> Arrays:
        """Give fold f the number `numbers[f]`, or drop its rows for -1. Folds that get one number are merged."""
        parts = defaultdict(list)
        for old in np.intersect1d(rows["fold"], np.flatnonzero(numbers >= 0)):
            parts[numbers[old]].append({name: v[rows["fold"] == old] for name, v in rows.items() if name != "fold"})
        return concatenate(cls.in_fold(reduce(cls.merge, alike), fold) for fold, alike in parts.items())

    @classmethod
    def fit_parameters(cls, rows: Arrays) -> Arrays:
        """Whatever is too slow to compute from the rows each time that the reference is opened."""
        return {}

    def without(self, folds: tuple[int, ...]) -> Self:
        """The model as it would be had these folds not been learned."""
        kept = ~np.isin(self.state.rows.get("fold", ()), folds)
        return type(self)(self.state._replace(rows={name: values[kept] for name, values in self.state.rows.items()}))


def add_counts(first: Arrays, second: Arrays) -> Arrays:
    """A `merge` for states that have a row of counts for each "view"."""
    rows = concatenate([first, second])
    views, counts = np.unique(of_view := rows.pop("view")), rows.items()
    return {"view": views} | {name: np.stack([v[of_view == n].sum(0, v.dtype) for n in views]) for name, v in counts}


def is_in_use(passed: np.ndarray, watched: np.ndarray, share: float) -> np.ndarray:
    """Where things have `passed` for more than this share of the time for which each place was `watched`.

    A tenth of the busiest place's share is always enough, or a quiet camera's only path would never be in use.
    """
    shares = passed / np.maximum(watched, 1e-9)
    return np.asarray(shares > min(share, shares.max() / 10))


class Channel(Learner[Clip]):
    """One kind of irregularity. A channel of video takes a `scene.VideoClip`, and one of pictures a `Picture`.

    Attributes
    ----------
    name : str
        The `kind` of its events, under which its state and its causes are stored.
    version : int
        Part of each result's key. Raise it whenever the scores change, and earlier results are scored again.
    priors : tuple of TailPrior
        One for each map that `score` returns.
    linking : LinkingRule
        How its spots are joined into events of video.
    lag : tuple
        For how many seconds a thing goes unnoticed after it begins, and before it ends.
    must_last : bool
        Whether a brief, weak and small rise is normal, and no event.
    min_gain : float or None
        An accepted event suppresses this channel where it explains the query by so many bits better than the
        reference does. With None it never does.
    min_gain_if_equal : float or None
        A lower gain that is enough where the speed is also about that of the accepted event.
    is_appearance : bool
        Whether it measures how new a picture looks. Such channels are averaged, and the others are added to them.
    """

    version: ClassVar[int] = 1
    priors: ClassVar[tuple[TailPrior, ...]]
    linking: ClassVar[LinkingRule] = MOVING
    lag: ClassVar[tuple[float, float]] = 0.0, 0.0
    must_last: ClassVar[bool] = False
    min_gain: ClassVar[float | None] = -0.75
    min_gain_if_equal: ClassVar[float | None] = None
    is_appearance: ClassVar[bool] = False

    def score(self, clip: Clip) -> list[np.ndarray]:
        """A map for each of `priors`, in any unit, where 0 is normal and higher is more unusual.

        For video it is (t, y, x) in sites, or (y, x) for the whole clip. For a picture it is (y, x) on any grid.
        """
        raise NotImplementedError

    def weigh(self, tails: list[ExponentialTail]) -> tuple[float, list[ExponentialTail]]:
        """For pictures: the channel's weight (the composition has 1), and the tails that replace the fitted ones."""
        return 1.0, tails
