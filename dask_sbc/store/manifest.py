"""A store's manifest, kept in the attributes of its root zarr group. Writing it commits the store's data."""

import hashlib
import json
from typing import Any, ClassVar, Protocol, TypeVar, get_args, get_origin

import msgspec

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.walking import STORE_ATTRIBUTE
from dask_sbc.store.folder import Folder
from dask_sbc.store.hierarchy import METADATA

MANIFEST = METADATA


class Manifest(Protocol):
    KIND: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]


M = TypeVar("M", bound=Manifest)


class DamagedManifest(SbcError):
    """A manifest of the expected kind, and of no later version, that cannot be read."""


def key_of(*facts: Any) -> str:
    """A hash of the values that decide some data, as 24 hex digits, by which to name that data."""
    return _checksum(msgspec.to_builtins(facts))


def _checksum(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:24]


def write_manifest(folder: Folder, manifest: Manifest, key: str = MANIFEST) -> None:
    write_checked(folder, manifest_bytes(manifest), type(manifest), key)


def write_checked(folder: Folder, data: bytes, kind: type[Manifest], key: str = MANIFEST) -> None:
    """Write `manifest_bytes`, unless a reader would refuse them."""
    with blaming(folder, "be written, and is left as it was", msgspec.ValidationError, UnicodeError):
        _convert(json.loads(data)["attributes"][STORE_ATTRIBUTE]["content"], kind, folder)
    folder.write(key, data)


def manifest_bytes(manifest: Manifest) -> bytes:
    content = msgspec.to_builtins(manifest, enc_hook=lambda table: table.to_stored())
    envelope = {
        "kind": manifest.KIND,
        "format_version": manifest.FORMAT_VERSION,
        "checksum": _checksum(content),
        "content": content,
    }
    group = {"zarr_format": 3, "node_type": "group", "attributes": {STORE_ATTRIBUTE: envelope}}
    return json.dumps(group, sort_keys=True).encode()  # so the order in which items finish leaves no trace


def _convert(content: object, kind: type[M], folder: Folder) -> M:
    """The one type that msgspec does not know is `Rows`, which reads from the folder later."""

    def table(hint: Any, stored: object) -> object:
        return get_origin(hint).from_stored(folder, *get_args(hint), stored)

    fields = msgspec.structs.fields(kind)  # type: ignore[arg-type]
    absent: dict[str, object] = {field.name: {} for field in fields if hasattr(field.type, "from_stored")}
    return msgspec.convert(absent | content if isinstance(content, dict) else content, kind, dec_hook=table)


def _envelope(folder: Folder, key: str) -> dict[str, Any] | None:
    if not folder.exists(key):
        return None
    with blaming(folder.child(key), "be read, it is damaged", ValueError, AttributeError, TypeError, RecursionError):
        envelope = json.loads(folder.read(key)).get("attributes", {}).get(STORE_ATTRIBUTE)
        return None if envelope is None else dict(envelope)


def kind_of(folder: Folder) -> str | None:
    """The kind of dask_sbc store in a folder, such as "corpus", or None if it holds none."""
    envelope = _envelope(folder, MANIFEST)
    return None if envelope is None else str(envelope.get("kind"))


def version_of(folder: Folder) -> int:
    """The format version in which a store was last committed. Fields that an earlier one lacks have defaults."""
    return int((_envelope(folder, MANIFEST) or {})["format_version"])


def is_outdated(folder: Folder, kind: type[Manifest]) -> bool:
    return _is_before(_envelope(folder, MANIFEST), kind)


def _is_before(envelope: dict[str, Any] | None, kind: type[Manifest]) -> bool:
    return (envelope or {}).get("format_version") in range(1, kind.FORMAT_VERSION)


def read_manifest(folder: Folder, expected: type[M], key: str = MANIFEST) -> M:
    return _opened(_envelope(folder, key), expected, folder, key)


def _opened(envelope: dict[str, Any] | None, expected: type[M], folder: Folder, key: str) -> M:
    if envelope is None:
        cause = f"is not a {expected.KIND} store" if folder.exists() else "no such file or folder"
        raise SbcError(f"{folder}: {cause}")
    if envelope.get("kind") != expected.KIND:
        kind = " ".join(str(envelope.get("kind")).split())[:40]
        raise SbcError(f"{folder}: is a {kind} store, and a {expected.KIND} store is needed")
    version = envelope.get("format_version")
    if isinstance(version, int) and version > expected.FORMAT_VERSION:
        raise SbcError(
            f"{folder}: has format version {version}, and this release reads up to {expected.FORMAT_VERSION}; "
            "upgrade dask_sbc"
        )
    if version not in range(1, expected.FORMAT_VERSION + 1) or envelope.get("checksum") != _checksum(
        envelope.get("content")
    ):
        raise DamagedManifest(f"{folder.child(key)}: is damaged: it does not match its checksum or version")
    try:
        # Before 0.23, msgspec raises one of the last two for a whole number that is too large for a float.
        causes = msgspec.ValidationError, UnicodeError, SystemError, OverflowError
        with blaming(folder.child(key), "be read, it is damaged", *causes):
            content = envelope["content"]
            if _is_before(envelope, expected):
                from dask_sbc.store import migrate  # it imports the schemas, which import this module

                content = migrate.upgrade(expected.KIND, envelope["format_version"], content, folder)
            return content if isinstance(content, expected) else _convert(content, expected, folder)
    except SbcError as error:
        raise DamagedManifest(str(error)) from error
