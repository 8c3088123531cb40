"""The channels that a new reference gets. The composition comes first, and a tie goes to the earlier one."""

from collections.abc import Sequence
from typing import Any

from dask_sbc.detection.base import Channel
from dask_sbc.detection.channels import appearance, composition, flicker, hour, layout, place, pretrained, speed, still
from dask_sbc.detection.events import CAMERA, MOVEMENT, MOVING, PICTURE, UNFUSED, Cause
from dask_sbc.detection.faults import FAULTS
from dask_sbc.errors import SbcError

ChannelType = type[Channel[Any]]
VIDEO_CHANNELS: list[ChannelType] = [
    composition.VideoComposition,
    speed.Speed,
    place.Place,
    still.Still,
    appearance.Appearance,
    flicker.Flicker,
    hour.Hour,
]
PICTURE_CHANNELS: list[ChannelType] = [
    composition.PictureComposition,
    pretrained.Pretrained,
    layout.Layout,
]


def channels_by_name(temporal: bool) -> dict[str, ChannelType]:
    """The channels of video, or of pictures."""
    return {channel.name: channel for channel in (VIDEO_CHANNELS if temporal else PICTURE_CHANNELS)}


def channel_types(names: Sequence[str], temporal: bool) -> list[ChannelType]:
    """The channels that a reference names."""
    known = channels_by_name(temporal)
    if missing := [name for name in names if name not in known]:
        raise SbcError(f"the reference needs the channel {missing[0]!r}, which this release lacks; fit it again")
    return [known[name] for name in names]


def causes_named(names: Sequence[str], temporal: bool) -> list[Cause]:
    """How events are made from a map of causes with this legend, which is empty if there is no such map.

    A name that is no longer a channel gets the usual rule, so stored results outlive their channels.
    """
    if not names:
        return [Cause(composition.NAME, UNFUSED)]
    if not temporal:
        return [Cause(name, PICTURE) for name in names]
    known = {name: Cause(name, one.linking, one.must_last, one.lag) for name, one in channels_by_name(temporal).items()}
    known[MOVEMENT.name] = MOVEMENT
    return [known.get(name, Cause(name, CAMERA if name in FAULTS else MOVING)) for name in names]
