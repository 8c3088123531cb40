"""Finding the items that a label or a mask's file name refers to."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from dask_sbc.store.tables import as_text

Path = tuple[str, ...]


def _parts(name: str) -> Path:
    plain = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part.strip() for part in plain.split("/") if part.strip() not in ("", "."))


def _endings(parts: Path) -> list[Path]:
    """Longest first."""
    return [parts[start:] for start in range(len(parts))]


class Matcher:
    """Looks items up by their name or by the end of their source's path, with or without the suffix.

    `urls` gives each item's source. Case and the kind of slash count only where an exact name decides.
    """

    def __init__(self, urls: Mapping[str, str]) -> None:
        self._exact = {str(as_text(name)): name for name in urls} | {name: name for name in urls}
        self._by_name: dict[Path, set[str]] = defaultdict(set)
        self._by_ending: dict[Path, set[str]] = defaultdict(set)
        for name, url in urls.items():
            for form in name, posixpath.splitext(name)[0]:
                self._by_name[_parts(form)].add(name)
            for form in name, url, posixpath.splitext(name)[0], posixpath.splitext(url)[0]:
                for ending in _endings(_parts(form)):
                    self._by_ending[ending].add(name)

    def find(self, texts: Iterable[str]) -> dict[str, list[str]]:
        """The items that each text may mean.

        If none is found, the texts may be paths from before the sources moved, so their first folders are passed over.
        That is not done sooner, or the labels of another camera's clips of the same names would be taken for these.
        """
        found = {text: self._in_place(text) for text in texts}
        return found if any(found.values()) else {text: self._moved(text) for text in found}

    def _in_place(self, text: str) -> list[str]:
        if text in self._exact:
            return [self._exact[text]]
        return sorted(self._by_name.get(parts := _parts(text)) or self._by_ending.get(parts, set()))

    def _moved(self, text: str) -> list[str]:
        return sorted(next(filter(None, map(self._by_name.get, _endings(_parts(text)))), ()))
