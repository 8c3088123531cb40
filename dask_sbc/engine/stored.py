"""Opening the index and the channels of a stored reference."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

import psutil

from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.reference_index import ReferenceIndex, Router
from dask_sbc.composition.shard import Shard
from dask_sbc.config import setting
from dask_sbc.detection.balance import Balance
from dask_sbc.engine.accepted import Accepted
from dask_sbc.engine.cache import Cache
from dask_sbc.engine.composer import Composer, OtherChannels, VideoChannels
from dask_sbc.engine.inspecting import PictureChannels, Pretrained
from dask_sbc.store.accepted import load_excerpt
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.observations import load_lessons
from dask_sbc.store.pictures import load_network, load_places
from dask_sbc.store.reference import Alarms
from dask_sbc.store.shards import load_model, load_routes, load_shard
from dask_sbc.store.state import State

_MEMORY_SHARE = 0.2


def shard_cache(memory: int) -> Cache:
    """A cache of `sbc.cache` bytes, or of a share of `memory`. The shards of one block stay, however small it is."""
    return Cache(int(_MEMORY_SHARE * memory) if (given := setting("cache")) is None else given, MAX_SHARDS)


def open_index(folder: Folder, contents: Contents, shard: Callable[[int], Shard]) -> ReferenceIndex:
    """`shard` gives the shard of a number, from the caller's cache."""
    records, router = contents.shards, None
    if len(records) > MAX_SHARDS:
        router = Router.of((load_routes(folder, one.key) for one in records), contents.shard_extents())
    model = load_model(folder, contents.model)
    return ReferenceIndex(contents.settings.descriptor, model, contents.volumes(), len(records), shard, router)


def open_index_here(folder: Folder, contents: Contents) -> ReferenceIndex:
    """An index with a cache of its own. Few shards are read at once; many, as a search needs them."""
    if len(contents.shards) <= MAX_SHARDS:
        return open_index(folder, contents, [load_shard(folder, record.key) for record in contents.shards].__getitem__)
    return open_index(folder, contents, _CachedShards(folder, [record.key for record in contents.shards]))


def open_composer(
    state: State, contents: Contents, alarms: Alarms, index_of: Callable[[State], ReferenceIndex]
) -> Composer:
    """A state with its other channels and its accepted events. `index_of` opens the index of a state."""
    index, excerpts = index_of(state), [load_excerpt(state.folder, key) for key in alarms.accepted]
    settings, channels = contents.settings, None
    if isinstance(alarms.weighing, Balance):
        channels = _picture_channels(state, contents, alarms.weighing, index_of)
    elif alarms.weighing is not None:
        stills = [(still, one.place) for one in excerpts for still in one.stills]
        channels = VideoChannels(
            replace(load_lessons(state).experience(settings.mirror), accepted=stills), alarms.weighing
        )
    return Composer(index, settings, outlines=False, channels=channels, accepted=Accepted.of(excerpts, index))


def _picture_channels(
    state: State, contents: Contents, balance: Balance, index_of: Callable[[State], ReferenceIndex]
) -> OtherChannels:
    settings = contents.settings
    pretrained = None
    if settings.network and contents.pretrained:
        composer = Composer(index_of(State(state.folder, contents.pretrained)), settings.pretrained, outlines=False)
        pretrained = Pretrained(load_network(state.folder, settings.network), composer)
    return PictureChannels(load_places(state), balance, pretrained)


class _CachedShards:
    def __init__(self, folder: Folder, keys: list[str]) -> None:
        self._folder, self._keys, self._cache = folder, keys, shard_cache(psutil.virtual_memory().total)

    def __call__(self, number: int) -> Shard:
        return self._cache.get(number, lambda: load_shard(self._folder, self._keys[number]), attrgetter("nbytes"))

    def __reduce__(self) -> tuple[type, tuple[Folder, list[str]]]:
        return _CachedShards, (self._folder, self._keys)
