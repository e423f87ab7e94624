"""The file format: a zip of NumPy arrays, one of which is a JSON tree that refers to the others."""

import json
import zipfile
from typing import Any, BinaryIO

import numpy as np

from trsolver.backend import Array, Backend
from trsolver.checkpoint.migrations import migrate_record, migrate_tree
from trsolver.checkpoint.schema import VERSION, ListPrefix, export_record, restore_record
from trsolver.errors import CheckpointError

_EXTENSION_DTYPE = 2  # `isbuiltin` of dtypes such as bfloat16, which NumPy saves as raw bytes


def write_archive(file: BinaryIO, tree: dict[str, Any], backend: Backend) -> None:
    """Write `tree`: containers, scalars, arrays of `backend` and the records of `schema`."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, ListPrefix):
            return encode(value.items[: value.length])
        if record := export_record(value):
            tag, values = record
            return {tag: {key: encode(item) for key, item in values.items()}}
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        key, is_host = str(len(arrays)), isinstance(value, np.ndarray)
        arrays[key] = value if is_host else backend.to_storage(value)
        if (dtype := arrays[key].dtype).isbuiltin == _EXTENSION_DTYPE:
            arrays[key] = arrays[key].view(f"u{dtype.itemsize}")
            return {"bits": [key, dtype.name]}
        return {"host" if is_host else "array": key}

    manifest = json.dumps({"version": VERSION, "tree": encode(tree)})
    np.savez(file, trsolver=np.frombuffer(manifest.encode(), np.uint8), **arrays)


def read_archive(file: BinaryIO, name: object, backend: Backend, like: Array) -> dict[str, Any]:
    """Return the stored tree with the current version's keys, or raise `CheckpointError`.

    :param name: identifies the file in error messages.
    :param like: an array on the device that the arrays are loaded to.
    """

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in ("host", "array"):
            return arrays[content] if tag == "host" else backend.from_storage(arrays[content], like)
        if tag == "bits":
            return backend.from_storage(arrays[content[0]].view(content[1]), like)
        if tag == "tuple":
            return tuple(map(decode, content))
        values = {key: decode(item) for key, item in content.items()}
        tag, values = migrate_record(version, tag, values)
        return values if tag == "dict" else restore_record(tag, values)

    try:
        _verify_checksums(file)
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
        manifest = json.loads(arrays["trsolver"].tobytes())
        if (version := manifest["version"]) <= VERSION:
            return migrate_tree(version, dict(decode(manifest["tree"])))
    except (zipfile.BadZipFile, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(name, "is truncated, corrupt, or not a checkpoint") from error
    raise CheckpointError(
        name, f"has format version {version}, and this trsolver reads up to {VERSION}. Upgrade it"
    )


def _verify_checksums(file: BinaryIO) -> None:
    """Raise `BadZipFile` unless each entry is intact. NumPy parses a header before its checksum."""
    try:
        with zipfile.ZipFile(file) as entries:
            corrupt_name = entries.testzip()
    except Exception as error:  # a corrupt header can select any decompressor, or any offset
        raise zipfile.BadZipFile(error) from error
    if corrupt_name is not None:
        raise zipfile.BadZipFile(f"The entry {corrupt_name} is corrupt.")
