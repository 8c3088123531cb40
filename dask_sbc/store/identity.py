"""The identity of a store's items: an item is its content, whatever its file is called and wherever it lies.

| a source that is                                   | is                                                |
| -------------------------------------------------- | ------------------------------------------------- |
| an item's file, moved or renamed                   | that item, under the new name                     |
| an item's video, with more appended                | that item, to be processed again                  |
| a link to an item, or a copy with its file name    | skipped                                           |
| a forgotten file, or a link to it or a copy of it  | skipped                                           |
| other content under an item's name                 | a new item. The old one is set aside or removed   |

Equal files with different file names are separate items while both exist, since a frozen camera writes those.
"""

import dataclasses
import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import groupby, islice
from typing import Literal, Protocol

import msgspec
from msgspec.structs import replace

from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.media.source import (
    Source,
    StoredContent,
    content_digest,
    escape_name,
    has_grown_from,
    holds_content,
    is_local,
    is_named_by_path,
    local_path,
    revision_of,
    sampled_digest,
)
from dask_sbc.store.failures import WithFailures, has_gone
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item
from dask_sbc.store.rows import Rows

logger = logging.getLogger(__name__)
_REPLACED = re.compile(r" \(replaced [0-9a-f]{8}\)\Z")
_NEWEST_VIDEOS = 64
_ABSENCE = timedelta(days=90)
"""How long a forgotten file must have been gone before its record is dropped. Its disk may only be unmounted."""


class HasItem(Protocol):
    """A row of a store's manifest."""

    @property
    def item(self) -> Item: ...


class KnownFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record of an item's file, of a forgotten file, or of a copy of either.

    Attributes
    ----------
    fingerprint
        A hash that is cheap to compute, by which candidates for equal content are found.
    has_fixed_name
        Whether the user chose the name, as the key of a mapping. It then does not follow the file.
    tail
        That of its `Item`.
    gone_since
        When `forget` first found a forgotten file to be gone.
    """

    name: str
    url: str
    revision: str
    digest: str
    fingerprint: str
    state: Literal["item", "forgotten", "copy"] = "item"
    has_fixed_name: bool = False
    tail: str = ""
    gone_since: datetime | None = None

    @classmethod
    def of(cls, source: Source, digest: str, fingerprint: str) -> "KnownFile":
        return cls(source.name, source.url, source.revision, digest, fingerprint, has_fixed_name=_is_fixed(source))

    @classmethod
    def of_item(cls, item: Item) -> "KnownFile":
        return replace(cls.of(item.source, item.digest, item.sampled or item.digest), tail=item.tail)

    @classmethod
    def tombstone(cls, name: str, url: str, revision: str, digest: str | None) -> "KnownFile":
        """A forgotten file that has no item. Without a `digest`, only its URL and revision identify it."""
        digest = digest or key_of(url, revision)
        return cls(name, url, revision, digest, digest, "forgotten", not is_named_by_path(name, url))

    @property
    def key(self) -> str:
        """Its key in the table, which starts with its size so that files of one size are found together."""
        return f"{_size(self)} {key_of(self.digest, self.url, self.has_fixed_name and original_name(self.name))}"

    @property
    def content(self) -> StoredContent:
        return StoredContent(self.url, self.revision, self.digest)

    def may_be_named(self, source: Source) -> bool:
        # A mapping's key names a folder's only file, and becomes a prefix when a second one arrives.
        is_prefixed = source.url == self.url and source.name.startswith(f"{self.name}/")
        return original_name(self.name) == source.name or is_prefixed or not (self.has_fixed_name or _is_fixed(source))


class WithItems(WithFailures, msgspec.Struct, kw_only=True):
    """The part of a manifest that recognises its items' files. A store implements the first three members.

    `newest` has the modification times of the latest videos, by key. Only these may grow under another name.
    """

    files: Rows[KnownFile] = msgspec.field(default_factory=Rows)
    newest: dict[str, str] = {}
    is_indexed: bool = False

    @property
    def rows(self) -> Mapping[str, HasItem]:
        raise NotImplementedError

    def rename(self, name: str, item: Item) -> None:
        """Move a row to `item.name`, and give it this item."""
        raise NotImplementedError

    def remove(self, name: str) -> None:
        """Delete a row."""
        raise NotImplementedError

    def is_worth_keeping(self, name: str) -> bool:
        """Whether a row stays when other content takes its name."""
        return False

    def names(self) -> list[str]:
        """The sorted names of all items, failed ones included."""
        return sorted({*self.rows, *self.failed})

    def recognise(self, sources: Sequence[Source], store: Folder, again: bool = False) -> set[str]:
        """Move items to where their files are now, and return the names of the sources that are to be skipped.

        An item stays current if all its bytes are proved equal. Otherwise it keeps its old revision, and is done again.
        With `again`, forgotten files are not skipped. Raises if a source's name belongs to another file.
        """
        if not self.is_indexed:  # an older store has items without records of their files
            for item in (row.item for row in self.rows.values() if row.item.source.kind != "memory"):
                self._record(KnownFile.of_item(item))
            self.is_indexed = True
        links = _repeated_by_links(sources)
        changed = [s for s in sources if s.name not in links and not self._is_stored(s)]
        moves, copies = self._match([s for s in changed if s.kind != "memory"], sources)
        moved_roots = {(_root(known), _root(source)) for known, source in moves.items()}
        for source in (s for s in changed if s.name not in copies):
            self._check_name(source, moves, moved_roots, store)
        skipped = links | copies
        if skipped:
            what = counted(len(skipped), "file")
            logger.info("%s: skips %s as a link to or a copy of another, such as %s", store, what, min(skipped))
        for known in [known for known in moves if known.state == "forgotten"]:
            source = moves.pop(known)
            if again:
                self._unrecord(known)
                continue
            skipped.add(source.name)
            now = replace(known, name=source.name, url=source.url, revision=source.revision, gone_since=None)
            if now != known:
                self._unrecord(known)
                self._record(now)
        self._move_all({known.name: source for known, source in moves.items()})
        return skipped

    def admit(self, item: Item) -> None:
        """Record an item whose row is about to be stored. A row of other content under its name makes way."""
        if row := self.rows.get(item.name):
            if row.item.digest in item.digests or row.item.is_start_of(item.source):
                self._unrecord(KnownFile.of_item(row.item))
            else:
                self._vacate(item.name)
        if item.source.kind != "memory":
            self._record(KnownFile.of_item(item))

    def forget(self, name: str) -> None:
        """Remove an item and its failure, and keep a record by which its file is skipped wherever it turns up."""
        if row := self.rows.get(name):
            self._record(replace(KnownFile.of_item(row.item), state="forgotten", tail=""))
            self.remove(name)
        elif url := self.failed_urls.get(name):
            revision = attempt(revision_of, url)
            self._record(KnownFile.tombstone(name, url, revision if isinstance(revision, str) else "None None", None))
        self.forget_failure(name)

    def discard(self, name: str) -> None:
        """Remove all that is known of an item whose file is deleted for good."""
        if row := self.rows.get(name):
            self._unrecord(KnownFile.of_item(row.item))
            self.remove(name)
        self.forget_failure(name)

    def forgotten_names(self) -> list[str]:
        return sorted(known.name for known in self.files.values() if known.state == "forgotten")

    def expire_records(self) -> None:
        """Drop the records of forgotten files and copies that have long been gone."""
        now = datetime.now(UTC)
        for known in [known for known in self.files.values() if known.state != "item"]:
            since = known.gone_since or now if _has_left(known) else None
            if since and now - since > _ABSENCE:
                self._unrecord(known)
            elif since != known.gone_since:
                self._record(replace(known, gone_since=since))

    def _is_stored(self, source: Source) -> bool:
        row = self.rows.get(source.name)
        return row is not None and (row.item.source.url, row.item.source.revision) == (source.url, source.revision)

    def _match(self, changed: list[Source], listed: Sequence[Source]) -> tuple[dict[KnownFile, Source], set[str]]:
        """Return the source that each known file has become, and the names of the sources that are copies."""
        revisions = {source.url: source.revision for source in listed}
        moves, copies = dict[KnownFile, Source](), set[str]()

        @cache
        def has_left(known: KnownFile) -> bool:
            return revisions[known.url] != known.revision if known.url in revisions else _has_left(known)

        # A file that was only touched keeps its item, even if an equal one has turned up.
        in_place_first = sorted(self._with_equal_content(changed), key=lambda m: all(k.url != m[0].url for k in m[2]))
        for source, own, equals in in_place_first:
            real_path, file_name = _real_path(source.url), _file_name(source)
            equals.sort(key=lambda k: (k.name != source.name, k.url != source.url, _file_name(k) != file_name))
            for known in equals:
                is_moved = known.name == source.name or known.url == source.url or has_left(known)
                is_link = not is_moved and _real_path(known.url) == real_path
                if known not in moves and (is_moved or (is_link and not _is_link(source))):
                    is_proved = own.digest == known.digest or known.state == "forgotten"
                    moves[known] = source if is_proved else dataclasses.replace(source, revision=known.revision)
                    break
                if is_link or _file_name(known) == file_name:
                    copies.add(source.name)
                    copy = replace(own, state="copy")  # recorded, so that the next run does not hash it again
                    if (stored := self.files.get(copy.key)) is None or (stored.state == "copy" and stored != copy):
                        self._record(copy)
                    break
        matched = copies | {source.name for source in moves.values()}
        videos = sorted((one for one in changed if one.kind == "video" and one.name not in matched), key=change_order)
        for known in filter(has_left, self.files.among(self.newest).values() if videos else ()):
            # A video that grew was among the next to be closed. To try every new one would read them all many times.
            later = islice((one for one in videos if change_order(one) >= change_order(known)), _NEWEST_VIDEOS)
            following = later if is_local(known.url) else videos
            grown = (s for s in following if known.may_be_named(s) and has_grown_from(s, known.revision, known.tail))
            if known not in moves and (found := next(grown, None)):
                moves[known] = dataclasses.replace(found, revision=known.revision)
                videos.remove(found)
        return moves, copies

    def _with_equal_content(self, sources: list[Source]) -> Iterator[tuple[Source, KnownFile, list[KnownFile]]]:
        """Yield each source that equals known files or earlier sources, with a record of itself and those of theirs.

        A source is read only if another file has its size, and read whole only if their fingerprints agree too.
        """
        for size, group in groupby(sorted(sources, key=_size), _size):
            alike, known = list(group), [one for _, one in self.files.between(f"{size} ", f"{size}!")]
            by_place = {(one.url, one.revision): one for one in known}
            by_fingerprint, file_names = defaultdict[str, list[KnownFile]](list), Counter(map(_file_name, alike))
            for one in (one for one in known if one.state != "copy"):
                by_fingerprint[one.fingerprint].append(one)
            for source in (one for one in alike if known or file_names[_file_name(one)] > 1):
                found = attempt(_equals_of, source, by_place.get((source.url, source.revision)), by_fingerprint)
                if isinstance(found, SbcError):  # it fails as an item
                    continue
                own, equals = found
                yield source, own, equals
                if file_names[_file_name(source)] > 1 and not equals:
                    by_fingerprint[own.fingerprint].append(own)

    def _check_name(
        self, source: Source, moves: Mapping[KnownFile, Source], moved_roots: set[tuple[str, str]], store: Folder
    ) -> None:
        if (row := self.rows.get(source.name)) is None:
            return
        other = row.item.source
        is_same_corpus = other.kind == "volume" and Folder(other.url).parent == Folder(source.url).parent
        if other.url == source.url or other.kind == source.kind == "memory" or is_same_corpus:
            return
        if (_root(other), _root(source)) in moved_roots and has_gone(other.url):  # it was changed, and its folder moved
            return
        if self.files.get(KnownFile.of_item(row.item).key) not in moves and not holds_content(source, row.item.content):
            raise SbcError(
                f"{source.url}: its name {source.name} is taken in {store} by {other.url}; "
                "tell them apart with --root, or use another output"
            )

    def _move_all(self, moves: Mapping[str, Source]) -> None:
        """Move the items of these names. Each first gives up its name, since files may have swapped theirs."""
        held = {self._set_aside(old) if old != new.name else old: new for old, new in moves.items()}
        for name, new in held.items():
            if name != new.name and new.name in self.rows:
                self._vacate(new.name)
            self._move(name, dataclasses.replace(new, hints=self.rows[name].item.source.hints))

    def _vacate(self, name: str) -> None:
        """Free a name for other content."""
        item = self.rows[name].item
        if item.source.kind != "memory" and self.is_worth_keeping(name):
            self._set_aside(name)
        else:
            self._unrecord(KnownFile.of_item(item))
            self.remove(name)

    def _set_aside(self, name: str) -> str:
        """Rename an item to NAME (replaced DIGEST), and return that name."""
        item = self.rows[name].item
        aside = f"{original_name(item.name)} (replaced {item.digest[:8]})"
        self._move(name, dataclasses.replace(item.source, name=aside))
        return aside

    def _move(self, name: str, source: Source) -> None:
        if (item := self.rows[name].item).source != source:
            self._unrecord(KnownFile.of_item(item))
            self.rename(name, item := replace(item, source=source))
            self._record(KnownFile.of_item(item))

    def _record(self, known: KnownFile) -> None:
        self._unrecord(known)
        self.files[known.key] = known
        if known.tail:
            self.newest[known.key] = change_order(known)
            if len(self.newest) > _NEWEST_VIDEOS:
                del self.newest[min(self.newest, key=lambda key: (self.newest[key], key))]

    def _unrecord(self, known: KnownFile) -> None:
        self.newest.pop(known.key, None)
        self.files.pop(known.key, None)


def is_replaced(name: str) -> bool:
    return original_name(name) != name


def original_name(name: str) -> str:
    return _REPLACED.sub("", name)


def _is_fixed(source: Source) -> bool:
    return source.kind != "volume" and not is_named_by_path(original_name(source.name), source.url)


def _size(file: Source | KnownFile) -> str:
    """The first word of a revision: the size of a file, or a hash that a folder keeps when it is renamed."""
    return file.revision.partition(" ")[0]


def change_order(file: Source | KnownFile) -> str:
    """Sorts files by their last change. An object's revision has no time, so its name, which often has, must do."""
    return file.revision.partition(" ")[2] if is_local(file.url) else file.url


def _root(file: Source | KnownFile) -> str:
    """The URL that its name is relative to."""
    return file.url.removesuffix(file.name)


def _file_name(file: Source | KnownFile) -> str:
    return posixpath.basename(file.url)


def _has_left(known: KnownFile) -> bool:
    """Whether a file has gone or changed. A folder is only checked for having gone."""
    return attempt(revision_of, known.url) != known.revision if " " in known.revision else has_gone(known.url)


def _equals_of(
    source: Source, stored: KnownFile | None, candidates: Mapping[str, list[KnownFile]]
) -> tuple[KnownFile, list[KnownFile]]:
    """A record of a source, and the known files with its content. `stored` has its hashes, if it is on record."""
    fingerprint = stored.fingerprint if stored else sampled_digest(source) or content_digest(source)
    known = [one for one in candidates.get(fingerprint, ()) if one.may_be_named(source)]
    # With the fingerprint as its digest, `holds_content` compares a later source with this file in full.
    digest = stored.digest if stored else content_digest(source) if known else fingerprint
    equals = [one for one in known if holds_content(source, one.content, (digest, fingerprint))]
    return KnownFile.of(source, digest, fingerprint), equals


def _real_path(url: str) -> str:
    return escape_name(os.path.realpath(local_path(url))) if is_local(url) else url


def _is_link(source: Source) -> bool:
    """Whether a source's name leads through a symbolic link."""
    return not is_named_by_path(source.name, _real_path(source.url))


def _repeated_by_links(sources: Sequence[Source]) -> set[str]:
    """The names of the sources that are the same file as another. The file's own name is the one that stays."""
    by_file = defaultdict(list)
    for source in sources:
        if not _is_fixed(source):
            by_file[_real_path(source.url)].append(source)
    return {link.name for same in by_file.values() if len(same) > 1 for link in sorted(same, key=_is_link)[1:]}
