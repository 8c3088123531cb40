"""`summary.csv` and `events.csv`, which repeat the rows of results for other programs.

In a large store, an index divides each file into blocks of consecutive names. Only the blocks whose rows may have
changed are formatted again. The bytes of the others are copied from the old file.
"""

import heapq
import io
import json
import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple

import google_crc32c
import msgspec

from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import csv_bytes, write_csv
from dask_sbc.store.manifest import key_of
from dask_sbc.store.results_manifest import EVENT_COLUMNS, SUMMARY_COLUMNS, ResultsManifest
from dask_sbc.store.rows import END

_INDEX = "tables.json"
BLOCK_NAMES = 1024


class _CsvBlock(NamedTuple):
    """The rows from the name `first` to the next block's: a hash of what they were made from, their length and CRC."""

    first: str
    signature: str
    length: int
    crc: int


class _CsvFile(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: Callable[[Iterable[str]], Iterable[Iterable[object]]]


def write_tables(folder: Folder, manifest: ResultsManifest) -> None:
    """Bring both CSV files up to date with the manifest. A file that is up to date is not written."""
    files = [
        _CsvFile("events.csv", EVENT_COLUMNS, manifest.event_rows),
        _CsvFile("summary.csv", SUMMARY_COLUMNS, manifest.summary_rows),  # last, so an item in it has its events
    ]
    if not manifest.scored.segment_keys:
        for file in files:
            write_csv(folder, file.name, file.columns, file.rows(manifest.names()))
        return
    index: dict[str, list[_CsvBlock]] = {}
    with suppress(SbcError, ValueError):  # without an index, the files are written whole
        index = msgspec.convert(json.loads(folder.read(_INDEX)), dict[str, list[_CsvBlock]])
    updated = {file.name: _update(folder, manifest, file, index.get(file.name, [])) for file in files}
    if updated != index:
        folder.write(_INDEX, json.dumps(updated).encode())


def _update(folder: Folder, manifest: ResultsManifest, file: _CsvFile, blocks: list[_CsvBlock]) -> list[_CsvBlock]:
    """Rewrite a file if any of its blocks is out of date, and return its new blocks."""
    header, signature = csv_bytes([file.columns]), _signer(manifest)
    is_intact = bool(blocks) and _matches(folder, file.name, header, blocks)
    if not is_intact:
        blocks = [_CsvBlock("", "", 0, 0)]
    ends = [*(block.first for block in blocks[1:]), END]
    current = {block for block, end in zip(blocks, ends, strict=True) if block.signature == signature(block.first, end)}
    if len(current) == len(blocks):
        return blocks
    written = []
    with folder.streaming(file.name) as new, folder.reading(file.name) if is_intact else io.BytesIO() as old:
        old.seek(new.write(header))
        for block, end in zip(blocks, ends, strict=True):
            data = old.read(block.length)
            if block in current:
                new.write(data)
                written.append(block)
                continue
            for low, high, names in _split(manifest, block.first, end):
                new.write(data := csv_bytes(file.rows(names)))
                written.append(_CsvBlock(low, signature(low, high), len(data), google_crc32c.value(data)))
    return written


def _split(manifest: ResultsManifest, low: str, high: str) -> Iterator[tuple[str, str, list[str]]]:
    """Divide the names in [low, high) into blocks, and yield the bounds and the names of each."""
    failed = sorted(name for name in manifest.failed if low <= name < high)
    names = (name for name, _ in groupby(heapq.merge(failed, manifest.scored.names_between(low, high))))
    batch = list(islice(names, BLOCK_NAMES))
    # A short remainder joins the last block, or each new name would split a tiny block off a full one.
    while len(following := list(islice(names, BLOCK_NAMES))) >= BLOCK_NAMES // 2:
        yield low, following[0], batch
        low, batch = following[0], following
    yield low, high, batch + following


def _signer(manifest: ResultsManifest) -> Callable[[str, str], str]:
    """Make a function that hashes everything on which the CSV rows of the names in [low, high) depend."""
    failed = sorted(manifest.failed.items())
    references = {key: scoring.reference for key, scoring in manifest.scorings.items()}
    # A reference gains a scoring each time that it learns, which changes no earlier row.
    usual = statistics.mode(sorted(references.values(), key=str)) if references else None
    common = key_of(manifest.camera, usual, {key: url for key, url in references.items() if url != usual})

    def signature(low: str, high: str) -> str:
        own = failed[bisect_left(failed, (low,)) : bisect_left(failed, (high,))]
        return key_of(common, own, manifest.scored.signature(low, high), manifest.histories.signature(low, high))

    return signature


def _matches(folder: Folder, name: str, header: bytes, blocks: Iterable[_CsvBlock]) -> bool:
    """Whether a file is as its index says. It may have been deleted, edited, or written just before a kill."""
    with suppress(SbcError), folder.reading(name) as file:
        checks = (google_crc32c.value(file.read(block.length)) == block.crc for block in blocks)
        return file.read(len(header)) == header and all(checks) and not file.read(1)
    return False
