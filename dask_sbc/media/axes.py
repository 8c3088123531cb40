"""Which axis of an array is time, height, width or colour."""

from collections.abc import Sequence

from dask_sbc.errors import SbcError

UNUSED = "-"
"""An axis of length 1 that has no meaning."""
_LETTERS = {
    **dict.fromkeys(["t", "time", "frame", "frames", "z"], "t"),
    **dict.fromkeys(["y", "row", "height"], "y"),
    **dict.fromkeys(["x", "col", "column", "width"], "x"),
    **dict.fromkeys(["c", "channel", "channels", "band", "rgb"], "c"),
}


def named_axes(shape: Sequence[int], names: Sequence[object]) -> str | None:
    """Translate axis names to a string such as "tyxc", or None if they describe no image or video.

    The names may leave out the axes of length 1.
    """
    if len(names) == sum(length != 1 for length in shape):
        remaining = iter(names)
        names = [UNUSED if length == 1 else next(remaining) for length in shape]
    if len(names) != len(shape):
        return None
    letters = [_LETTERS.get(str(name).lower(), "?") for name in names]
    spare = "?t" if letters.count("t") > 1 else "?"  # of time and depth, the one that has a length is time
    axes = "".join(UNUSED if length == 1 and a in spare else a for a, length in zip(letters, shape, strict=True))
    used = axes.replace(UNUSED, "")
    well_formed = {"y", "x"} <= set(used) <= set("tyxc") and len(set(used)) == len(used)
    return axes if well_formed and ("c" not in axes or 1 <= shape[axes.index("c")] <= 4) else None


def find_axes(shape: Sequence[int], given: str | None, names: Sequence[object], label: str) -> str:
    """The axes that the user gives, else those that the array names, else the usual ones for its shape."""
    if given:
        axes = named_axes(shape, given)
    else:
        squeezed = [length for length in shape if length != 1]
        guesses = (names, _usual(shape), _usual(squeezed) if len(shape) > 3 else "")
        axes = next(filter(None, (named_axes(shape, guess) for guess in guesses)), None)
    if axes is None:
        raise SbcError(
            f"{label}: cannot read the shape {tuple(shape)} as {given or 'a picture'}; name its axes with "
            "--axes, from t, y, x and c (1 to 4 channels)"
        )
    return axes


def _usual(shape: Sequence[int]) -> str:
    ends_in_colour = len(shape) > 2 and shape[-1] <= 4
    usual = {3: "yxc", 4: "tyxc"} if ends_in_colour else {2: "yx", 3: "tyx", 5: "tczyx"}
    return usual.get(len(shape), "")
