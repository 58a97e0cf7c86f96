"""A Parquet file, or a folder of them, as consecutive parts that can be read one by one."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.splits import parts_of_paths
from labelfleet.workers.errors import UserError

SUFFIXES = (".parquet", ".pq", ".parq")
PART_BYTES = 64 * 2**20  # decoded
_MOST_SLICES = 8  # of one row group: each slice decodes the rows before it too
_BATCH_BYTES = 8 * 2**20
_BYTES_A_ROW = 50  # of memory, for its id and labels
_SAMPLED_PARTS = 8
_SAMPLED_COLUMNS = 64  # at a time, since each holds a page in memory


@dataclass(frozen=True)
class File:
    location: str
    size: int | None
    mtime_ns: int | None
    partition: dict[str, str | None]  # the columns that its path gives

    @contextmanager
    def open(self) -> Iterator[Any]:
        from pyarrow import parquet

        try:
            with storage.open_input(self.location) as file:
                yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and storage.is_uri(self.location):
                raise  # an outage, which a retry may get past
            raise UserError(f"{self.location} cannot be read as Parquet: {error}") from None


@dataclass(frozen=True)
class Part:
    """Some rows of consecutive row groups."""

    file: File
    groups: range
    rows: range | np.ndarray  # ascending, counted from the first of `groups`
    row_bytes: int

    def batches(self, names: Sequence[str]) -> Iterator[pa.Table]:
        now = storage.info(self.file.location)
        if (now.size, now.mtime_ns) != (self.file.size, self.file.mtime_ns):
            raise UserError(
                f"{self.file.location} was changed or removed during the work. Run the command "
                "again once nothing writes to it."
            )
        given = self.file.partition
        stored = [name for name in names if name not in given]
        size = int(np.clip(_BATCH_BYTES // self.row_bytes, 16, self.rows[-1] + 1))
        rows, start = self.rows, 0
        with self.file.open() as file:
            for batch in file.iter_batches(size, list(self.groups), stored, use_threads=False):
                stop = start + len(batch)
                own = rows[bisect_left(rows, start) : bisect_left(rows, stop)]
                if 0 < len(own) < len(batch):
                    batch = cells.take(batch, np.asarray(own) - start)
                if len(own):
                    columns = [
                        pa.repeat(cells.strings([given[name] or ""])[0], len(own))
                        if name in given
                        else cells.plain(batch[name])
                        for name in names
                    ]
                    yield pa.Table.from_arrays(columns, names=list(names))
                if (start := stop) > rows[-1]:
                    return

    def read(self, names: Sequence[str]) -> pa.Table:
        tables, size = [], 0
        for table in self.batches(names):  # repeated text may be far larger than the footer says
            tables.append(table)
            limits.check_memory(size := size + 4 * table.nbytes)
        return pa.concat_tables(tables)


@dataclass(frozen=True)
class ParquetFiles:
    parts: list[Part]
    names: list[str]
    schema: pa.Schema  # of the first file
    is_folder: bool

    @classmethod
    def open(cls, source: str, inside: dict[str, fs.FileInfo] | None = None) -> "ParquetFiles":
        """Reads only footers. `inside` is what `parquet_files_in` gives, for a folder."""
        source = storage.absolute(source)
        found = {"": storage.info(source)} if inside is None else inside
        splits = parts_of_paths(list(found)) or [""] * len(found)
        files = []
        for (name, info), split in zip(found.items(), splits, strict=True):
            pairs = [map(unquote, f.split("=", 1)) for f in name.split("/")[:-1] if "=" in f]
            given = {k: None if v == "__HIVE_DEFAULT_PARTITION__" else v for k, v in pairs}
            given = ({"split": split} if len(set(splits)) > 1 else {}) | given
            location = storage.join(source, name) if name else source
            files.append(File(location, info.size, info.mtime_ns, given))
        parts: list[Part] = []
        first: tuple[File, list[str], pa.Schema] | None = None
        for file, schema, own in storage.in_parallel(_read_footer, files, 16):
            names = [*schema.names, *file.partition]
            first = first or (file, names, schema)
            if own and (differing := sorted(set(names) ^ set(first[1]))):
                raise UserError(
                    f"only one of {first[0].location} and {file.location} has the columns "
                    f"{cells.listing(differing)}. Keep files with the same columns in the folder."
                )
            parts += own
        assert first is not None
        return cls(parts, first[1], first[2], inside is not None)

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def decoded_bytes(self) -> int:
        return sum(len(part.rows) * part.row_bytes for part in self.parts)

    def read(self, names: Sequence[str]) -> pa.Table:
        needed, tables = self.rows * (_BYTES_A_ROW + 8 * len(names)), []
        limits.check_memory(needed)
        for table in storage.in_parallel(lambda part: part.read(names), self.parts, 4):
            tables.append(table)
            limits.check_memory(needed := needed + table.nbytes)
        return _joined(tables)

    def head(self, rows: int) -> tuple[pa.Table, np.ndarray]:
        """About so many rows and their numbers, from the starts of parts that lie far apart."""
        starts = np.cumsum([0, *(len(part.rows) for part in self.parts)])
        whole = [index for index, part in enumerate(self.parts) if part.rows[0] == 0]
        chosen = spread(whole, _SAMPLED_PARTS)
        each = min(rows, 4 * _BATCH_BYTES // self.parts[0].row_bytes) // len(chosen) + 8
        parts = [replace(self.parts[i], rows=self.parts[i].rows[:each]) for i in chosen]
        sampled, columns = replace(self, parts=parts), []
        for names in cells.blocks_of(self.names, _SAMPLED_COLUMNS):
            columns += sampled.read(names).columns
        numbers = [starts[i] + np.array(part.rows) for i, part in zip(chosen, parts, strict=True)]
        return pa.Table.from_arrays(columns, names=self.names), np.concatenate(numbers)


def spread[T](parts: list[T], most: int) -> list[T]:
    places = np.linspace(0, len(parts) - 1, min(most, len(parts))).round().astype(int)
    return [parts[place] for place in places]


def _joined(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"the files give a column different types: {error}") from None


def _read_footer(file: File) -> tuple[File, pa.Schema, list[Part]]:
    with file.open() as opened:
        schema, footer = opened.schema_arrow, opened.metadata
    file = replace(
        file, partition={k: v for k, v in file.partition.items() if k not in schema.names}
    )
    parts: list[Part] = []
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if not (rows := group.num_rows):
            continue
        row_bytes = max(group.total_byte_size // rows, 8 * footer.num_columns, 1)
        last = parts[-1] if parts and parts[-1].rows[0] == 0 else None
        if last and (len(last.rows) + rows) * row_bytes <= PART_BYTES:
            groups = range(last.groups.start, number + 1)
            parts[-1] = replace(last, groups=groups, rows=range(len(last.rows) + rows))
            continue
        slices = int(np.clip(round(rows * row_bytes / PART_BYTES), 1, min(rows, _MOST_SLICES)))
        for index in range(slices):
            own = range(rows * index // slices, rows * (index + 1) // slices)
            parts.append(Part(file, range(number, number + 1), own, row_bytes))
    return file, schema, parts


def parquet_files_in(folder: str, listed: dict[str, fs.FileInfo]) -> dict[str, fs.FileInfo]:
    """The data files among those `listed` under `folder`, with numbers in their natural order."""
    visible = [name for name in listed if not re.search(r"(^|/)(\.|_[^=/]*(/|$))", name)]
    found = [name for name in visible if name.lower().endswith(SUFFIXES)]
    if not found and visible and not any("." in name.rpartition("/")[2] for name in visible):
        with storage.open_input(storage.join(folder, visible[0])) as file:
            found = visible if file.read(4) == b"PAR1" else []  # Hive and Athena add no suffix
    if found and any(name.startswith("_delta_log/") for name in listed):
        raise UserError(
            "this is a Delta table, whose files also hold deleted rows. Export it as Parquet."
        )
    found.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
    return {name: listed[name] for name in found}
