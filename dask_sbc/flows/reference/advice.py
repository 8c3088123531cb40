"""What `fit` tells its user about a reference of pictures."""

import logging
import math
from statistics import median_high

from dask_sbc.errors import counted
from dask_sbc.store.reference import Snapshot

logger = logging.getLogger(__name__)
_MOST_NAMED, _LATEST = 10, 256
_SMALLEST_DEFECT, _WORTH_SAYING = 3, 1.25


def name_outliers(reference: Snapshot) -> None:
    if outliers := reference.outliers():
        named = [f"{name} ({score:.0f})" for name, score in outliers.items()]
        logger.warning(
            "%s: against a threshold of %.0f, these stand out from the rest: %s%s. A defect in the reference hides its "
            "like, so look at them, and fit again without any that is not good",
            *(reference.state.folder, reference.threshold(), ", ".join(named[:_MOST_NAMED])),
            f" and {counted(len(named) - _MOST_NAMED, 'more picture')}" if len(named) > _MOST_NAMED else "",
        )


def say_what_was_scaled_away(reference: Snapshot) -> None:
    settings, latest = reference.contents.settings, reference.contents.items[-_LATEST:]
    side = median_high(min(item.size) for item in latest)
    if not settings.temporal and (factor := side / settings.side) >= _WORTH_SAYING:
        logger.warning(
            "%s: its pictures are scaled from %d to %d pixels on the shorter side, so a defect under about %d pixels "
            "across may pass; --size %d keeps them whole, at %.0f times the time and storage",
            *(reference.state.folder, side, settings.side, math.ceil(_SMALLEST_DEFECT * factor), side, factor**2),
        )
