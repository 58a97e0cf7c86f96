"""Opens a data file or folder with the reader of its format."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from functools import partial

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns.names import is_image_file
from labelfleet.orchestrator.data.formats import (
    annotations,
    arff,
    delimited,
    folders,
    libsvm,
    parquet,
    records,
    workbook,
)
from labelfleet.orchestrator.data.formats.text_files import (
    Malformed,
    not_empty,
    read_text,
    read_utf8,
    suffix_of,
)
from labelfleet.orchestrator.data.image_files import images_in, is_hidden
from labelfleet.orchestrator.data.options import FOLDER_LABELS, DataOptions
from labelfleet.orchestrator.data.parquet_files import SUFFIXES, ParquetFiles, parquet_files_in
from labelfleet.orchestrator.data.sheet import FORMATS, Sheet, naming
from labelfleet.workers.errors import UserError

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".arff")
_NOT_READ = (
    r"\.(xls|ods|zip|tar|tgz|7z|npy|npz|mat|pkl|pickle|pt|h5|hdf5|html?|pdf|docx?|db|sqlite)"
)
_USUAL_NAMES = r"(data(set)?\.ya?ml|labels\.json|annotations\.xml|metadata\.\w+|_classes\.csv)"


def read_sheet(source: str, options: DataOptions) -> Sheet:
    """Messages leave out the file's name, which the caller adds."""
    if storage.is_folder(source):
        sheet = _read_folder(source, options)
        sheet.base = sheet.base or storage.absolute(source)
        return sheet
    if not storage.is_file(source):
        raise UserError("no such file. Check the path.")
    sheet = _read_file(source, options)
    sheet.base = storage.parent(source)
    return sheet


def _read_file(source: str, options: DataOptions) -> Sheet:
    suffix = suffix_of(source)
    if re.fullmatch(_NOT_READ, suffix) or is_image_file(source):
        raise UserError(f"{suffix} is not a format of data files. {FORMATS}")
    if suffix in SUFFIXES:
        return parquet.read(ParquetFiles.open(source), options.id)
    if suffix in (".xlsx", ".xlsm"):
        return workbook.read(source, options)
    if suffix in (".yaml", ".yml"):
        return folders.read_yolo(source)
    if suffix == ".xml":
        return annotations.read_xml(source)
    if suffix == ".arff":
        return arff.read(read_text(source), source, options)
    if suffix == ".json":
        return records.read_document(read_text(source), source, options.sheet)
    try:
        data = not_empty(read_utf8(source))
        if suffix in (".jsonl", ".ndjson") or re.match(rb'\{".*\}(\n|$)', data):
            return records.read_lines(data)
        if annotations.is_fasttext(data):
            return annotations.read_fasttext(data)
        if libsvm.recognises(data):
            return libsvm.read(data)
        return delimited.read(data, options.header)
    except Malformed as error:
        if suffix in _TABLES:
            raise
        raise UserError(f"its format is not known. {FORMATS} Read as CSV, ", *error.args) from None


def _read_folder(source: str, options: DataOptions) -> Sheet:
    listed = storage.list_files(source, recursive=True)
    if inside := parquet_files_in(source, listed):
        return parquet.read(ParquetFiles.open(source, inside), options.id)
    files = [name for name in listed if not is_hidden(name)]
    candidates = list(_readings(source, files, images_in(source, listed), options))
    if options.labels in FOLDER_LABELS:
        candidates = [c for c in candidates if c.flags == f"--labels {options.labels}"]
    read = choose("this folder's labels could be in several places.", candidates)
    if read is None:
        raise UserError(
            "this folder has no labels in a known form. Give the label file, and the folder with "
            f"--images. {FORMATS}"
        )
    return read()


def _readings(
    source: str, files: list[str], images: list[str], options: DataOptions
) -> Iterator[Candidate[Callable[[], Sheet]]]:
    def read_inside(name: str) -> Sheet:
        with naming(name):
            return read_sheet(storage.join(source, name), options)

    xml = [name for name in files if name.lower().endswith(".xml")]
    if len(xml) > 1 and 2 * len(xml) >= len(images):
        read = partial(annotations.read_voc, source, xml, images)
        yield Candidate(read, Evidence.STRONG, "--labels xml", "Pascal VOC's files")
    known = set(files)
    with_text = sum(not known.isdisjoint(folders.text_files_of(image)) for image in images)
    if with_text:
        evidence = Evidence.FAIR if 2 * with_text >= len(images) else Evidence.WEAK
        read = partial(folders.read_sidecars, source, images)
        yield Candidate(read, evidence, "--labels txt", "a .txt file for each image")
    if len(classes := set(folders.classes_of(images)) - {""}) > 1:
        read = partial(folders.read_class_folders, source, images)
        yield Candidate(read, Evidence.FAIR, "--labels folders", f"{len(classes):,} class folders")
    for name in files:
        is_usual = re.fullmatch(_USUAL_NAMES, name) is not None
        if is_usual or suffix_of(name) in _TABLES or suffix_of(name) == ".json":
            evidence = Evidence.FAIR if suffix_of(name) in _TABLES else Evidence.WEAK
            typed = shlex.quote(os.path.join(source, name))
            evidence = Evidence.STRONG if is_usual else evidence
            yield Candidate(partial(read_inside, name), evidence, typed, "in place of the folder")
