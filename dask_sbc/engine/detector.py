"""`Detector`: a reference and its threshold in this process, for one picture at a time or a live camera."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import ArrayLike

from dask_sbc.config import setting
from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import defect_mask, find_events, numbered_steps
from dask_sbc.engine.composer import in_process
from dask_sbc.engine.executor import Executor
from dask_sbc.engine.fit import fit_reference
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.loading import CachingStore, composer_of
from dask_sbc.engine.options import FitOptions, check_rate
from dask_sbc.engine.sources import ArrayOptions, Arrays, hints_of, probe_array, probe_arrays
from dask_sbc.engine.stream import LiveEvent, stream_events
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Location
from dask_sbc.store.extents import RECORD_FIELDS, event_of, event_table, frame_scores, frame_steps, source_mask
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import FittedReference, Reference, ReferenceManifest, calibration_of, fitted_of
from dask_sbc.store.reference_arrays import MemoryStore, ReferenceStore

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


class Prediction:
    """The same values that `score` stores for an item, in memory.

    Attributes
    ----------
    score, threshold, flagged
        The peak of `frame_scores`, where higher is more irregular, and whether it is above the threshold.
    irregularity : ndarray
        The score of each cell, (t, y, x).
    frame_scores, frame_steps : ndarray
        The peak irregularity of each source frame, and the time step that it lies in.
    """

    def __init__(
        self, grid: CellGrid, irregularity: np.ndarray, causes: np.ndarray | None, threshold: float | None
    ) -> None:
        probe = grid.probed.probe
        self._settings, self._causes, self._cuts = grid.settings, causes, grid.cuts
        self._size, self._is_clip = probe.size, probe.is_clip
        self._steps = grid.steps(0, len(irregularity))
        self._steps["peak"] = irregularity.max(axis=(1, 2))
        self.irregularity, self.frame_scores = irregularity, frame_scores(self._steps, probe.frames)
        self.frame_steps = frame_steps(self._steps, probe.frames)
        self.score, self.threshold = float(irregularity.max()), threshold
        self.flagged = threshold is not None and self.score > threshold

    def __repr__(self) -> str:
        return f"<Prediction: score {self.score:.1f}, {'flagged' if self.flagged else 'not flagged'}>"

    @cached_property
    def events(self) -> "pd.DataFrame":
        """What rose above the threshold: `peak_score`, the extent, the time of the peak, `kind` and `fault`."""
        settings, found = self._settings, []
        if self.threshold is not None and self.flagged:
            steps = numbered_steps(self.irregularity, self._causes)
            causes = causes_named(settings.causes, settings.temporal)
            found = find_events(steps, self.threshold, causes, settings.step_seconds, len(self._steps), self._cuts)
        events = [event_of(one, self._steps[one.moments], self._size, settings) for one in found]
        return event_table(events).drop(columns=list(RECORD_FIELDS))

    @cached_property
    def mask(self) -> np.ndarray:
        """The source's pixels that lie in a defect (y, x), or for a clip in a cell above the threshold (t, y, x)."""
        values, threshold = self.irregularity, np.inf if self.threshold is None else self.threshold
        above = values > threshold if self._settings.temporal else defect_mask(values[0], threshold)[None]
        by_frame = np.zeros((len(self.frame_scores), *above.shape[1:]), np.bool_)
        for step, cells in zip(self._steps, above, strict=True):
            by_frame[step["start_frame"] : step["end_frame"] + 1] |= cells
        mask = source_mask(by_frame, self._size, self._settings)
        return mask if self._is_clip else mask[0]


class Detector:
    """Finds what is irregular in arrays, with the values that `score` gives for them.

    It starts no cluster and writes no file. Threads may share one, and it can be pickled.

    Parameters
    ----------
    reference : path or reference
        What `dask_sbc.fit` wrote or returned. `Detector.fit` needs no store.
    false_alarm_rate : float, optional
        The share of normal images, or of normal minutes of video, that may be flagged. By default the reference's.

    Attributes
    ----------
    threshold : float or None
        The score above which an item is flagged. It is None if nothing could be held out, and may be set.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> gravel = data.gravel()
    >>> detector = sbc.Detector.fit([gravel[top : top + 64, :64] for top in range(0, 448, 64)])
    >>> spoilt = gravel[:64, 64:128].copy()
    >>> spoilt[24:40:2, 24:40] = 255
    >>> prediction = detector.predict(spoilt)
    >>> prediction.flagged, prediction.mask.shape, bool(prediction.mask[32, 32])
    (True, (64, 64), True)
    """

    def __init__(self, reference: Reference | Location, *, false_alarm_rate: float | None = None) -> None:
        check_rate(false_alarm_rate)
        if isinstance(reference, Reference):
            stored = fitted_of(reference)
        elif isinstance(reference, str | os.PathLike):
            stored = FittedReference.read(Folder.at(reference))
        else:
            raise SbcError(f"a Detector opens a fitted reference, not {type(reference).__name__}; try Detector.fit")
        self._open(CachingStore(stored.state.folder), stored.manifest, false_alarm_rate or stored.false_alarm_rate)

    @classmethod
    def fit(
        cls,
        arrays: Arrays,
        *,
        mirror: bool = False,
        size: int | None = None,
        fps: float | None = None,
        ignore: Location | None = None,
        features: Location | None = None,
        turn: int | None = None,
        false_alarm_rate: float | None = None,
        **reading: Unpack[ArrayOptions],
    ) -> "Detector":
        """Fit a reference in memory.

        Parameters
        ----------
        arrays : array, list of arrays or mapping from names to arrays
            Normal images (y, x[, c]), or normal clips (t, y, x[, c]). A stack is one clip; for the images in it,
            pass `list(stack)`.
        mirror, size, fps, ignore, features, turn, false_alarm_rate
            As in `dask_sbc.fit`.
        **reading
            `axes`, `value_range` and `source_fps`: how the arrays are read.

        Returns
        -------
        Detector
        """
        rate = setting("false-alarm-rate", false_alarm_rate)
        probed = probe_arrays(arrays, hints_of(**reading))
        options, store = FitOptions.of(size, fps, mirror, ignore, features, turn), MemoryStore()
        with in_process():
            _, manifest = fit_reference(probed, options.settings_for(probed, store), Executor(), store, rate=rate)
        detector = cls.__new__(cls)
        detector._open(store, manifest, rate)
        return detector

    def _open(self, store: ReferenceStore, manifest: ReferenceManifest, rate: float) -> None:
        with in_process():
            self._composer = composer_of(store, manifest.state, manifest.alarms)
        calibration = calibration_of(manifest, self._composer.settings)
        self.threshold = calibration.threshold(rate)
        if shortfall := calibration.shortfall(rate):
            logger.warning("%s", shortfall)

    def __repr__(self) -> str:
        threshold = "no threshold" if self.threshold is None else f"threshold {self.threshold:.2f}"
        return f"<Detector of {'video' if self._composer.settings.temporal else 'images'}, {threshold}>"

    def predict(self, array: ArrayLike, **reading: Unpack[ArrayOptions]) -> Prediction:
        """Score one image, or one clip.

        Parameters
        ----------
        array : array
            An image (y, x[, c]) or a clip (t, y, x[, c]). Integers fill their type, and floats run from 0 to 1.
        **reading
            `axes`, `value_range` and `source_fps`. Without `source_fps` a clip runs at the reference's rate.

        Returns
        -------
        prediction
            With `score`, `threshold`, `flagged`, `irregularity`, `frame_scores`, `events` and `mask`.
        """
        settings = self._composer.settings
        grid = CellGrid(probe_array(array, "query", hints_of(**reading)), settings)
        windows = self._composer.compose_windows(grid)
        maps, causes = zip(*((window.irregularity, window.causes) for window in windows), strict=True)
        joined_causes = np.concatenate(causes) if settings.has_channels else None
        return Prediction(grid, np.concatenate(maps), joined_causes, self.threshold)

    def stream(
        self,
        frames: Iterable[ArrayLike],
        fps: float | None = None,
        *,
        axes: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> Iterator[LiveEvent]:
        """Watch frames, without end if need be, and yield each event once it is established.

        Parameters
        ----------
        frames : iterable of arrays
            Each (y, x[, c]), all of one size. They are drawn only as the events are asked for.
        fps : float, optional
            The rate at which they were filmed. By default the reference's.
        axes, value_range
            How each frame is read.

        Returns
        -------
        events : iterator
            Each has the columns of a prediction's `events` as attributes. One whose `status` is "open" is still
            going on, and the stream keeps its end, box and peak up to date.
        """
        settings = self._composer.settings
        if not settings.temporal:
            raise SbcError("the reference is images, and a stream needs video; call predict on each picture")
        if fps is not None and not (isinstance(fps, Real) and 0 < fps < math.inf):
            raise SbcError(f"fps must be above 0, not {fps!r}")
        if not isinstance(frames, Iterable) or isinstance(frames, str | bytes):
            raise SbcError(f"frames must be an iterable of arrays, not {type(frames).__name__}")
        if self.threshold is None:
            raise SbcError("the reference is too short to have a threshold, so no event could be raised; set one")
        hints = hints_of(axes, value_range)
        return stream_events(frames, float(fps or settings.fps), hints, self._composer, self.threshold)
