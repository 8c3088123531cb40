"""The interface of a channel: one kind of irregularity, learned from the reference and scored clip by clip."""

from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from dask_sbc.detection.events import MOVING, LinkingRule
from dask_sbc.detection.tails import ExponentialTail, TailPrior

Arrays = dict[str, np.ndarray]
Clip = TypeVar("Clip")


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

    @classmethod
    def of_folds(cls, folds: dict[int, Arrays], parameters: Arrays) -> "ChannelState":
        """From the rows of each fold."""
        labelled = [rows | {"fold": np.full(len(next(iter(rows.values()))), n)} for n, rows in folds.items() if rows]
        names = labelled[0] if labelled else ()
        return cls({name: np.concatenate([rows[name] for rows in labelled]) for name in names}, parameters)

    def by_fold(self) -> dict[int, Arrays]:
        """The rows of each fold."""
        labels = self.rows.get("fold", np.zeros(0))
        named = [(name, values) for name, values in self.rows.items() if name != "fold"]
        return {n: {name: values[labels == n] for name, values in named} for n in np.unique(labels).tolist()}

    def without(self, folds: tuple[int, ...]) -> "ChannelState":
        kept = ~np.isin(self.rows.get("fold", ()), folds)
        return self._replace(rows={name: values[kept] for name, values in self.rows.items()})


class Learner(Generic[Clip]):
    """A model whose state is learned from clips in separate tasks, and merged."""

    name: ClassVar[str]

    def __init__(self, state: ChannelState) -> None:
        self.state = state

    @classmethod
    def learn(cls, clip: Clip) -> Arrays:
        """The rows that one clip of the reference adds to the state."""
        return {}

    @classmethod
    def merge(cls, first: Arrays, second: Arrays) -> Arrays:
        """Join the rows of two parts of one fold. By default all are kept."""
        return {name: np.concatenate([first[name], second[name]]) for name in first}

    @classmethod
    def fit_parameters(cls, rows: Arrays) -> Arrays:
        """Whatever is too slow to compute from the rows each time that the reference is opened."""
        return {}

    def without(self, folds: tuple[int, ...]) -> Self:
        """The model as it would be had these folds not been learned."""
        return type(self)(self.state.without(folds))


def add_counts(first: Arrays, second: Arrays) -> Arrays:
    """A `merge` for states that are one row of counts."""
    return {name: first[name] + second[name] for name in first}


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
    must_last : bool
        Whether a brief, weak and small rise is normal, and no event.
    min_gain : float or None
        An accepted event suppresses this channel where it explains the query by so many bits better than the
        reference does. With None it never does.
    min_gain_if_equal : float or None
        A lower gain that is enough where the score is also about that of the accepted event.
    is_appearance : bool
        Whether it measures how new a picture looks. Such channels are averaged, and the others are added to them.
    """

    version: ClassVar[int] = 1
    priors: ClassVar[tuple[TailPrior, ...]]
    linking: ClassVar[LinkingRule] = MOVING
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
        """For pictures: the channel's weight from 0 to 1, and the tails to judge its maps by, given the fitted ones."""
        return 1.0, tails
