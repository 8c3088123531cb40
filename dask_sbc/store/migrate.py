"""Reading stores of earlier format versions. Nothing here writes, so a read-only store opens too."""

from typing import Any

from dask_sbc.store import migrate_reference
from dask_sbc.store.folder import Folder


def upgrade(kind: str, version: int, content: Any, folder: Folder) -> Any:
    """Convert a manifest's JSON content from an earlier version to the present schema, or to an instance of it."""
    if kind in ("reference", "reference state"):
        return migrate_reference.upgrade(kind, version, content, folder)
    return content
