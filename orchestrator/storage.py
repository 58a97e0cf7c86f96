"""Files by location, which is a local path or a URI that pyarrow knows, such as `s3://`."""

import functools
import os
import posixpath
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa
from pyarrow import fs

from workers.errors import UserError

Location = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"

_URI = re.compile(r"([a-z][a-z0-9]+://[^/]*)(.*)", re.DOTALL)
_LOCAL = fs.LocalFileSystem()


def is_uri(location: Location) -> bool:
    return _URI.match(os.fspath(location)) is not None


def absolute(location: Location) -> str:
    if is_uri(location):
        return os.fspath(location).rstrip("/")
    return os.path.abspath(os.path.expanduser(location))


def join(folder: Location, *names: str) -> str:
    return (posixpath if is_uri(folder) else os.path).join(os.fspath(folder), *names)


def parent(location: Location) -> str:
    return (posixpath if is_uri(location) else os.path).dirname(absolute(location))


def locate(location: Location) -> tuple[fs.FileSystem, str]:
    """The file system that holds `location`, and its path there."""
    uri = _URI.match(absolute(location))
    if uri is None:
        return _LOCAL, absolute(location)
    system, root = _bucket(uri[1])
    return system, root.rstrip("/") + uri[2]


@functools.cache
def _bucket(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot open {uri}: {error}") from error


def info(location: Location) -> fs.FileInfo:
    system, path = locate(location)
    return system.get_file_info(path)


def is_file(location: Location) -> bool:
    return bool(info(location).is_file)


def is_folder(location: Location) -> bool:
    return bool(info(location).type == fs.FileType.Directory)


def list_files(folder: Location, recursive: bool = False) -> dict[str, fs.FileInfo]:
    """The files of `folder` by their path inside it, sorted; none if it does not exist."""
    system, path = locate(folder)
    found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    files = {entry.path[len(path) :].lstrip("/"): entry for entry in found if entry.is_file}
    return dict(sorted(files.items()))


def open_input(location: Location) -> pa.NativeFile:
    """A seekable file of the bytes as they are stored."""
    system, path = locate(location)
    return system.open_input_file(path)


def read_bytes(location: Location) -> bytes:
    with open_input(location) as file:
        return bytes(file.read())


@contextmanager
def open_output(location: Location) -> Iterator[pa.NativeFile]:
    """A file that appears whole, or not at all."""
    system, path = locate(location)
    if not is_uri(location):
        system.create_dir(os.path.dirname(path))
    partial = f"{path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    try:
        with system.open_output_stream(partial, compression=None) as file:
            yield file
        system.move(partial, path)
    except BaseException:
        with suppress(OSError):
            system.delete_file(partial)
        raise


def write_bytes(location: Location, data: bytes) -> None:
    with open_output(location) as file:
        file.write(data)


def delete(location: Location) -> None:
    system, path = locate(location)
    with suppress(FileNotFoundError):
        system.delete_file(path)


def delete_if_empty(folder: Location) -> None:
    if not is_uri(folder):  # an object store has no folders
        with suppress(OSError):
            os.rmdir(absolute(folder))
