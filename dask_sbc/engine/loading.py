"""Opening the index, the channels and the composer of a stored reference."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter

import numpy as np
import psutil

from dask_sbc.composition.features.network import Network
from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.model import Model
from dask_sbc.composition.reference_index import ReferenceIndex, Router
from dask_sbc.composition.shard import Shard
from dask_sbc.config import setting
from dask_sbc.detection.fusion import ChannelModels
from dask_sbc.engine.accepted import AcceptedIndex
from dask_sbc.engine.cache import Cache, remembered
from dask_sbc.engine.composer import ChannelScorer, Composer
from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import NetworkRecord
from dask_sbc.store.reference import AlarmModel
from dask_sbc.store.reference_arrays import ReferenceStore

_MEMORY_SHARE = 0.2


def shard_cache(memory: int) -> Cache:
    """A cache of `sbc.cache` bytes, or of a share of `memory`. The shards of one block stay, however small it is."""
    return Cache(int(_MEMORY_SHARE * memory) if (given := setting("cache")) is None else given, MAX_SHARDS)


@dataclass(frozen=True)
class CachingStore(ReferenceStore):
    """A store with a cache of shards of its own, which is not pickled."""

    cache: Cache = field(default_factory=lambda: shard_cache(psutil.virtual_memory().total), compare=False)

    def load_shard(self, key: str) -> Shard:
        return self.cache.get(key, partial(super().load_shard, key), attrgetter("nbytes"))

    def __reduce__(self) -> tuple[type, tuple[Folder]]:
        return CachingStore, (self.folder,)


@remembered
def model_of(store: ReferenceStore, key: str) -> Model:
    return store.load_model(key)


@remembered
def network_of(store: ReferenceStore, record: NetworkRecord) -> Network:
    return store.load_network(record)


@remembered
def index_of(store: ReferenceStore, state: str) -> ReferenceIndex:
    """Shards are loaded as searches need them, unless they are few and the store PRELOADS."""
    contents = store.read_state(state)
    keys, router = [shard.key for shard in contents.shards], None
    shard = partial(_load_shard, store, keys)
    if len(keys) > MAX_SHARDS:
        router = Router.of((store.load("shards", key, "routes")[0] for key in keys), contents.shard_extents())
    elif store.PRELOADS:
        shard = partial(list.__getitem__, list(map(store.load_shard, keys)))
    model = store.load_model(contents.model)
    return ReferenceIndex(contents.settings.descriptor, model, contents.volumes(), len(keys), shard, router)


def _load_shard(store: ReferenceStore, keys: list[str], number: int) -> Shard:
    return store.load_shard(keys[number])


@remembered
def channels_of(store: ReferenceStore, state: str) -> ChannelModels:
    """Without the accepted events."""
    return ChannelModels.of(store.read_state(state).settings.channel_types, store.channel_states(state))


@remembered
def composer_of(store: ReferenceStore, state: str, alarms: AlarmModel) -> Composer:
    """A state with its channels and its accepted events. It gives the irregularity, and no outlines."""
    contents, index = store.read_state(state), index_of(store, state)
    settings, excerpts = contents.settings, [store.load_excerpt(one.key) for one in alarms.accepted]
    scorer = pretrained = None
    if settings.network and contents.pretrained and alarms.fusion:
        described = Composer(index_of(store, contents.pretrained), settings.pretrained, outlines=False)
        pretrained = store.load_network(settings.network), described
    if alarms.fusion:
        stills = [(one.stills, one.place) for one in excerpts]
        models = ChannelModels.of(settings.channel_types, store.channel_states(state), stills)
        if len(alarms.fusion.tails) != len(models.priors):
            raise SbcError(f"{store.folder}: its tails do not fit its channels; fit it again with --overwrite")
        scorer = ChannelScorer(models, alarms.fusion, pretrained)
    accepted = AcceptedIndex.of(excerpts, alarms, index, contents) if excerpts else None
    return Composer(index, settings, outlines=False, channels=scorer, accepted=accepted)


@partial(remembered, most=2)  # consecutive tasks are of the same day
def composer_without_days(store: ReferenceStore, state: str, alarms: AlarmModel, days: tuple[int, ...]) -> Composer:
    """The same, with a camera's channels as they would be had these days not been learned."""
    scorer = (composer := composer_of(store, state, alarms)).channels
    assert scorer is not None and scorer.models.scene is not None
    folds = tuple(np.flatnonzero(np.isin(scorer.models.scene.folds.day, days)).tolist())
    return replace(composer, channels=scorer._replace(models=scorer.models.without(folds)))
