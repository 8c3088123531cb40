"""Decoding the sound tracks of a video file."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.media.containers import decode_packets, open_video, packets


def count_tracks(url: str) -> int:
    with open_video(url) as (container, _):
        return len(container.streams.audio)


def read_track(url: str, number: int, rate: int, length: int) -> Iterator[np.ndarray]:
    """Yield a track as mono samples at this `rate`, in pieces of at most `length`."""
    with open_video(url) as (container, _):
        if (track := container.streams.audio[number]).codec_context is None:
            raise SbcError(f"{url}: its sound cannot be decoded")
        frames = decode_packets(track, packets(container, track))
        # A resampler takes one format, and a broadcast may change it.
        for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = av.AudioResampler("flt", "mono", rate, frame_size=length)
            yield from (one.to_ndarray()[0] for frame in chain(alike, [None]) for one in resampler.resample(frame))
