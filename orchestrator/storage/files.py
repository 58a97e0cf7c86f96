"""Files by location, which is a local path or a URI that pyarrow knows, such as `s3://`."""

import errno
import functools
import io
import itertools
import os
import posixpath
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pyarrow as pa
from pyarrow import fs

from labelfleet.workers.errors import UserError

Location = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
REQUESTS_AT_ONCE = 64  # an object store takes tens of milliseconds to answer each

_URI = re.compile(r"(?!file:)([a-z][a-z0-9]+://[^/]*)(.*)", re.DOTALL)
# A query of pyarrow's options. Any other "?" is part of a name, as in `photo.jpg?width=200`.
_QUERY = re.compile(
    r"([a-z0-9]+://[^/?]*)(/[^?]*)\?((?:[^?]*&)?(?:region|location|scheme|endpoint_override"
    r"|project_id|retry_limit_seconds|smart_defaults|(?:allow|tls)_[a-z_]+)=[^?]*)"
)
_JOB_FOLDER = "/runtime_resources/working_dir_files/"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCAL = fs.LocalFileSystem()
_guards: dict[str, Callable[[], None]] = {}


def is_uri(location: Location) -> bool:
    return _URI.match(os.fspath(location)) is not None


def absolute(location: Location) -> str:
    """A URI's query moves up to its bucket, so that names can be added to the end."""
    if query := _QUERY.fullmatch(os.fspath(location)):
        return f"{query[1]}?{query[3].replace('/', '%2F')}{query[2]}".rstrip("/")
    if is_uri(location):
        return os.fspath(location).rstrip("/")
    return os.path.abspath(os.path.expanduser(os.fspath(location).removeprefix("file://")))


def join(folder: Location, *names: str) -> str:
    return (
        posixpath.join(absolute(folder), *names) if is_uri(folder) else os.path.join(folder, *names)
    )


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
    pa.set_io_thread_count(max(pa.io_thread_count(), REQUESTS_AT_ONCE))  # it caps connections too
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
    file = system.open_input_file(path)
    return pa.PythonFile(_SeekOnRead(file), "r") if system.type_name == "gcs" else file


class _SeekOnRead(io.RawIOBase):
    """On `gs://` a seek is a request for bytes, which fails at the end, where zipfile starts."""

    def __init__(self, file: pa.NativeFile) -> None:
        self.file, self.size = file, file.size()
        self.position = self.file_position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "A seek went past the file's start")
        self.position = position
        return position

    def read(self, count: int = -1) -> bytes:
        left = self.size - self.position
        if (count := left if count < 0 else min(count, left)) <= 0:
            return b""
        if self.position != self.file_position:
            self.file.seek(self.position)
        data = self.file.read(count)
        self.position = self.file_position = self.position + len(data)
        return bytes(data)

    def close(self) -> None:
        self.file.close()
        super().close()


def read_bytes(location: Location) -> bytes:
    with open_input(location) as file:
        return bytes(file.read())


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = REQUESTS_AT_ONCE
) -> Iterator[Result]:
    """`map` for functions that wait for storage. It works only a little ahead."""
    waiting = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(
            pool.submit(function, item) for item in itertools.islice(waiting, 2 * threads)
        )
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(pool.submit(function, item) for item in itertools.islice(waiting, 1))


def check_lasting(location: Location) -> None:
    """Refuse a place that Ray deletes after the job."""
    if not is_uri(location) and _JOB_FOLDER in os.path.realpath(absolute(location)) + "/":
        raise UserError(
            f"{os.path.relpath(absolute(location))} lies in this Ray job's working directory, "
            "which Ray deletes. Give an s3:// or gs:// URI, or an absolute path on a lasting disk."
        )


@contextmanager
def guarded(folder: str, check: Callable[[], None]) -> Iterator[None]:
    """Call `check`, which may raise, before any file under `folder` appears or is deleted."""
    _guards[folder] = check
    try:
        yield
    finally:
        del _guards[folder]


def _ask_guards(location: Location) -> None:
    for folder, check in list(_guards.items()):
        if absolute(location).startswith(folder + "/"):
            check()


@contextmanager
def open_output(location: Location, atomic: bool = True) -> Iterator[pa.NativeFile]:
    """A file that appears whole, or not at all.

    On S3 that takes a copy, of at most 5 GB. A file with its own checksum need not be `atomic`.
    """
    check_lasting(location)
    system, path = locate(location)
    written = f"{path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}" if atomic else path
    try:
        if not is_uri(location):
            system.create_dir(os.path.dirname(path))
        with system.open_output_stream(written, compression=None) as file:
            yield file
        if atomic:
            _ask_guards(location)
            system.move(written, path)
    except BaseException as error:
        with suppress(OSError):
            system.delete_file(written)
        if isinstance(error, OSError) and error.errno in _NO_SPACE:
            raise no_space(location, error) from error
        raise


def no_space(location: Location, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {location}: {os.strerror(error.errno or errno.ENOSPC)}. "
        "Make room, and run the same command again; it keeps what is finished."
    )


def write_bytes(location: Location, data: bytes) -> None:
    with open_output(location) as file:
        file.write(data)


def write_text(location: Location, text: str) -> None:
    write_bytes(location, text.encode(errors="backslashreplace"))


def delete(location: Location) -> None:
    system, path = locate(location)
    _ask_guards(location)
    with suppress(FileNotFoundError):
        system.delete_file(path)


def delete_if_empty(folder: Location) -> None:
    if not is_uri(folder):  # an object store has no folders
        with suppress(OSError):
            os.rmdir(absolute(folder))
