"""What a reference of pictures keeps for its other channels: the places, and a pretrained network."""

import numpy as np

from dask_sbc.composition.features.network import Network
from dask_sbc.detection.places import Places
from dask_sbc.store.arrays import load_arrays, save_group
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import NetworkRecord
from dask_sbc.store.state import State


def save_places(state: State, places: Places) -> None:
    folder = state.folder / "places" / state.key
    save_group(folder, {}, layouts=places.layouts, items=places.items, whiteners=places.whiteners)


def load_places(state: State) -> Places:
    return Places(*load_arrays(state.folder / "places" / state.key, "layouts", "items", "whiteners"))


def save_network(reference: Folder, record: NetworkRecord, network: Network) -> None:
    save_group(reference / "networks" / record.key, {"graph": "byte"}, graph=np.frombuffer(network.graph, np.uint8))


def load_network(reference: Folder, record: NetworkRecord) -> Network:
    return Network(
        load_arrays(reference / "networks" / record.key, "graph")[0].tobytes(), f"{reference}: {record.name}"
    )
