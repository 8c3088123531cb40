"""`summary.csv` and `events.csv`, which repeat the rows of results for other programs.

In a large store an index cuts each file into blocks of names. Only the blocks whose rows may have changed are made
again, and the bytes of the others are copied.
"""

import heapq
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby, islice
from typing import BinaryIO, NamedTuple

import google_crc32c
import msgspec

from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.results_manifest import EVENT_COLUMNS, SUMMARY_COLUMNS, ResultsManifest
from dask_sbc.store.tables import csv_bytes, write_csv

_INDEX = "tables.json"
BLOCK_NAMES = 1024


class _Block(NamedTuple):
    """The names from `first` to the next block's. `parts` has the length and CRC-32C of its rows in each file."""

    first: str
    signature: str
    parts: list[tuple[int, int]]


class _Table(NamedTuple):
    file: str
    columns: Sequence[str]
    rows: Callable[[Iterable[str]], Iterable[Iterable[object]]]


def write_tables(folder: Folder, manifest: ResultsManifest) -> None:
    tables = [
        _Table("summary.csv", SUMMARY_COLUMNS, manifest.summary_rows),
        _Table("events.csv", EVENT_COLUMNS, manifest.event_rows),
    ]
    if not manifest.scored.segment_keys:
        for table in tables:
            write_csv(folder, table.file, table.columns, table.rows(_names(manifest, "", None)))
        return
    blocks = _intact_blocks(folder, tables) or [_Block("", "", [(0, 0)] * len(tables))]
    ends = [*(block.first for block in blocks[1:]), None]
    signature = _signing(manifest)
    is_current = [block.signature == signature(block.first, end) for block, end in zip(blocks, ends, strict=True)]
    if all(is_current):
        return
    written: list[_Block] = []
    with ExitStack() as stack:
        new = [stack.enter_context(folder.streaming(table.file)) for table in tables]
        old = [stack.enter_context(folder.reading(table.file)) for table in tables] if blocks[0].signature else []
        for table, file in zip(tables, new, strict=True):
            file.write(csv_bytes([table.columns]))
        for table, file in zip(tables, old, strict=False):
            file.seek(len(csv_bytes([table.columns])))
        for block, end, stays in zip(blocks, ends, is_current, strict=True):
            held = [file.read(length) for file, (length, _) in zip(old, block.parts, strict=False)]
            for first, last, parts in (
                [(block.first, end, held)] if stays else _made(manifest, tables, block.first, end)
            ):
                for file, part in zip(new, parts, strict=True):
                    file.write(part)
                sums = [(len(part), google_crc32c.value(part)) for part in parts]
                written.append(block if stays else _Block(first, signature(first, last), sums))
    folder.write(_INDEX, json.dumps(written).encode())


def _made(
    manifest: ResultsManifest, tables: Sequence[_Table], low: str, high: str | None
) -> Iterator[tuple[str, str | None, list[bytes]]]:
    """The blocks of the names from `low` to before `high`: each one's bounds, and its rows in each table."""
    names = _names(manifest, low, high)
    batch = list(islice(names, BLOCK_NAMES))
    while True:
        following = list(islice(names, BLOCK_NAMES))
        if len(following) < BLOCK_NAMES // 2:  # or each new name would split a sliver off a full block
            batch, following = batch + following, []
        yield low, following[0] if following else high, [csv_bytes(table.rows(batch)) for table in tables]
        if not following:
            return
        low, batch = following[0], following


def _names(manifest: ResultsManifest, low: str, high: str | None) -> Iterator[str]:
    failed = sorted(name for name in manifest.failed if low <= name and (high is None or name < high))
    return (name for name, _ in groupby(heapq.merge(failed, manifest.scored.names_between(low, high))))


def _signing(manifest: ResultsManifest) -> Callable[[str, str | None], str]:
    """A function that gives a hash of all that decides the rows between two names."""
    failed = sorted(manifest.failed.items())
    common = key_of(manifest.camera, {key: scoring.reference for key, scoring in manifest.scorings.items()})

    def signature(low: str, high: str | None) -> str:
        own = failed[bisect_left(failed, (low,)) : None if high is None else bisect_left(failed, (high,))]
        return key_of(common, own, manifest.scored.signature(low, high), manifest.histories.signature(low, high))

    return signature


def _intact_blocks(folder: Folder, tables: Sequence[_Table]) -> list[_Block] | None:
    """The index, unless it or a file has been lost, edited, or left behind by a kill."""
    with suppress(SbcError, ValueError, IndexError):
        blocks = msgspec.convert(json.loads(folder.read(_INDEX)), list[_Block])
        for number, table in enumerate(tables):
            with folder.reading(table.file) as file:
                if not _holds(file, csv_bytes([table.columns]), [block.parts[number] for block in blocks]):
                    return None
        return blocks
    return None


def _holds(file: BinaryIO, header: bytes, parts: Iterable[tuple[int, int]]) -> bool:
    if file.read(len(header)) != header:
        return False
    return all(google_crc32c.value(file.read(length)) == crc for length, crc in parts) and not file.read(1)
