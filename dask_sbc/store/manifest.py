"""A store's manifest, which is kept in the attributes of its root zarr group. Writing it commits the store's data."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar, Protocol, TypeVar, get_args, get_origin

import msgspec

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.listing import STORE_ATTRIBUTE
from dask_sbc.store.folder import METADATA, Folder


class Manifest(Protocol):
    """A msgspec struct that is the schema of one kind of store."""

    KIND: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]


M = TypeVar("M", bound=Manifest)


class DamagedManifest(SbcError):
    """A manifest has the expected kind and is not too new, but cannot be read."""


def key_of(*inputs: Any) -> str:
    """Hash the values that determine some data to 24 hex digits, under which that data is stored."""
    return _checksum(msgspec.to_builtins(inputs))


def _checksum(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:24]


def write_manifest(folder: Folder, manifest: Manifest, key: str = METADATA) -> None:
    write_checked(folder, manifest_bytes(manifest), type(manifest), key)


def write_checked(folder: Folder, data: bytes, schema: type[Manifest], key: str = METADATA) -> None:
    """Write the output of `manifest_bytes`, after checking that a reader would accept it."""
    with blaming(folder, "be written, and is left as it was", msgspec.ValidationError, UnicodeError):
        _convert(json.loads(data)["attributes"][STORE_ATTRIBUTE]["content"], schema, folder)
    folder.write(key, data)


def manifest_bytes(manifest: Manifest) -> bytes:
    """Encode a manifest as the metadata of a zarr group."""
    content = msgspec.to_builtins(manifest, enc_hook=lambda table: table.to_stored())
    envelope = {
        "kind": manifest.KIND,
        "format_version": manifest.FORMAT_VERSION,
        "checksum": _checksum(content),
        "content": content,
    }
    group = {"zarr_format": 3, "node_type": "group", "attributes": {STORE_ATTRIBUTE: envelope}}
    return json.dumps(group, sort_keys=True).encode()  # sorted, so the bytes do not depend on which task ended first


def read_manifest(folder: Folder, schema: type[M], key: str = METADATA) -> M:
    """Read and validate a manifest. One of an earlier format version is upgraded in memory."""
    envelope = _read_envelope(folder, key)
    if envelope is None:
        raise _no_store(folder, f"is not a {schema.KIND} store")
    if envelope.get("kind") != schema.KIND:
        kind = " ".join(str(envelope.get("kind")).split())[:40]
        raise SbcError(f"{folder}: is a {kind} store, and a {schema.KIND} store is needed")
    version, content, latest = envelope.get("format_version", 0), envelope.get("content"), schema.FORMAT_VERSION
    if isinstance(version, int) and version > latest:
        raise SbcError(
            f"{folder}: has format version {version}, and this release reads up to {latest}; upgrade dask_sbc"
        )
    if version not in range(1, latest + 1) or envelope.get("checksum") != _checksum(content):
        raise DamagedManifest(f"{folder.child(key)}: is damaged: it does not match its checksum or version")
    try:
        # Before 0.23, msgspec raises one of the last two for a whole number that is too large for a float.
        causes = msgspec.ValidationError, UnicodeError, SystemError, OverflowError
        with blaming(folder.child(key), "be read, it is damaged", *causes):
            if version < latest:
                from dask_sbc.store import migrate  # it imports the schemas, which import this module

                content = migrate.upgrade(schema.KIND, version, content, folder)
            return content if isinstance(content, schema) else _convert(content, schema, folder)
    except SbcError as error:
        raise DamagedManifest(str(error)) from error


def read_one_of(folder: Folder, schemas: Iterable[type[Manifest]], refusal: str) -> Manifest:
    """Read the manifest of a store of any of these kinds. `refusal` is the error's cause if it is of none."""
    kind = kind_of(folder)
    for schema in schemas:
        if kind == schema.KIND:
            return read_manifest(folder, schema)
    raise _no_store(folder, refusal)


def _no_store(folder: Folder, cause: str) -> SbcError:
    """The error for a path that is not the store that is needed. It may hold one for each camera."""
    with suppress(SbcError):
        if inside := next((name for name in folder.names()[:8] if kind_of(folder / name)), None):
            cause += f"; name one of the stores in it, such as {folder / inside}"
    return SbcError(f"{folder}: {cause if folder.exists() else 'no such file or folder'}")


def kind_of(folder: Folder) -> str | None:
    """The kind of dask_sbc store in a folder, such as "corpus", or None if it holds none."""
    envelope = _read_envelope(folder)
    return None if envelope is None else str(envelope.get("kind"))


def version_of(folder: Folder) -> Any:
    """The format version in which a store was last committed, or None. It is not validated."""
    return (_read_envelope(folder) or {}).get("format_version")


def _read_envelope(folder: Folder, key: str = METADATA) -> dict[str, Any] | None:
    if not folder.exists(key):
        return None
    with blaming(folder.child(key), "be read, it is damaged", ValueError, AttributeError, TypeError, RecursionError):
        envelope = json.loads(folder.read(key)).get("attributes", {}).get(STORE_ATTRIBUTE)
        return None if envelope is None else dict(envelope)


def _convert(content: object, schema: type[M], folder: Folder) -> M:
    """Convert JSON to the schema. Each `Rows` field, even an absent one, is bound to the folder of its segments."""

    def table(hint: Any, stored: object) -> object:
        return get_origin(hint).from_stored(folder, *get_args(hint), stored)

    fields = msgspec.structs.fields(schema)  # type: ignore[arg-type]
    absent: dict[str, object] = {field.name: {} for field in fields if hasattr(field.type, "from_stored")}
    return msgspec.convert(absent | content if isinstance(content, dict) else content, schema, dec_hook=table)
