"""The groups between a store's root and its arrays, by which zarr and xarray find their way."""

from dask_sbc.store.folder import Folder

METADATA = "zarr.json"
_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
_IN_FORMAT_1 = "items", "models", "shards"


def write_group(folder: Folder) -> None:
    if not folder.exists(METADATA):
        folder.write(METADATA, _GROUP)


def write_groups(folder: Folder) -> None:
    """Make groups of a store's folder KIND/KEY, and of KIND."""
    write_group(folder.parent)
    write_group(folder)


def children(folder: Folder) -> list[str]:
    return [name for name in folder.names() if name != METADATA]


def add_groups_to_format_1(store: Folder) -> None:
    for kind in _IN_FORMAT_1:
        for key in children(store / kind):
            if "." not in key:  # or it is no folder of ours
                write_groups(store / kind / key)
