"""The reference that another command is given: a fitted one is opened, and sources are fitted on the way."""

import logging
import os
from dataclasses import replace

from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import check_unchanged
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.fit import refresh
from dask_sbc.flows.inputs import Inputs, Reading, Sources, find_inputs
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of
from dask_sbc.store.records import SHORTEST_STEP
from dask_sbc.store.reference import FittedReference, Reference, fitted_of

logger = logging.getLogger(__name__)


def fitted_reference(reference: Reference | Sources | None) -> FittedReference | None:
    """The reference that is named, or None for sources."""
    if isinstance(reference, Reference):
        return fitted_of(reference)
    if isinstance(reference, str | os.PathLike) and kind_of(Folder.at(reference)) not in (None, "corpus"):
        return FittedReference.read(Folder.at(reference))
    return None


def check_options(fitted: FittedReference, options: FitOptions) -> None:
    if conflicts := options.conflicts(fitted.contents.settings, fitted.manifest.caps):
        raise SbcError(f"{fitted.state.folder}: was not fitted with this {conflicts[0]}; fit it again with that option")


def whole_or_fit(
    reference: Reference | Sources, how: Reading, mirror: bool, folder: Folder, rooted: bool = False
) -> FittedReference:
    """A reference that holds all of its footage, in short time steps. A camera's is indexed again, into `folder`.

    `how.root` applies to the reference's sources only if they are `rooted`.
    """
    options = FitOptions(mirror=mirror, alarms=False)
    if fitted := fitted_reference(reference):
        check_options(fitted, options)
    else:
        fitted = refresh(folder, find_inputs(reference, how if rooted else replace(how, root=None), folder), options)
    contents, url, advice = fitted.contents, fitted.state.folder, "fit it with --max-size none"
    items, settings = contents.items, contents.settings
    if contents.is_whole and settings.step_frames == SHORTEST_STEP:
        return fitted
    if error := next(filter(None, (attempt(check_unchanged, item) for item in items)), None):
        if contents.is_whole:  # it has all footage, and long time steps only cost some accuracy
            logger.warning("%s, so the long time steps of %s are searched, which is less accurate", error, url)
            return fitted
        raise SbcError(f"{error}, and {url} keeps only part of its footage; {advice}")
    logger.warning("%s: keeps only part of its frames, so all are indexed now; to save time, %s", url, advice)
    options = FitOptions(settings.side, settings.fps, settings.mirror, settings.ignore, alarms=False)
    return refresh(folder, Inputs([item.source for item in items]), options)
