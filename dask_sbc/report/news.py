"""What is new in a report: the items and events that the report before it did not list."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from dask_sbc.store.folder import Folder

_FILE = "listed.json"


class Listed(msgspec.Struct, frozen=True):
    """The keys of all that a report lists, and of what is new among it."""

    known: frozenset[str]
    new: frozenset[str] = frozenset()

    @classmethod
    def after_earlier(cls, assets: Folder, keys: Iterable[str]) -> "Listed":
        """A report that adds nothing keeps the news of the one before. The first report has none."""
        known = frozenset(keys)
        if assets.exists(_FILE):
            with suppress(msgspec.DecodeError):
                earlier = msgspec.json.decode(assets.read(_FILE), type=cls)
                return cls(known, known - earlier.known or known & earlier.new)
        return cls(known)

    def write(self, assets: Folder) -> None:
        assets.write(_FILE, msgspec.json.encode(self, order="sorted"))
