"""The registry of file formats, and conversion hints for unsupported formats."""

import importlib
from pathlib import Path

from jaxlin.data import text
from jaxlin.data.dataset import Layout
from jaxlin.data.readers.source import Reader, Source
from jaxlin.errors import InputError
from jaxlin.options import ReadOptions

UNSUPPORTED_FORMATS = {
    (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"): "a spreadsheet: save it as CSV",
    (".arff",): "ARFF: load it with scipy.io.arff.loadarff, and save it as CSV",
    (".mat",): "a MATLAB .mat file: load it with scipy.io.loadmat, and save x and y as .npz",
    (".pt", ".pth", ".pkl", ".pickle", ".joblib"): (
        "a pickle, which could run code: save its arrays as .npz or .safetensors"
    ),
    (".h5", ".hdf5", ".nc"): "HDF5: save its arrays as .npy or .npz",
    (".json",): "JSON: save it with one object on each line, as .jsonl",
    (".arrow", ".feather", ".orc", ".avro", ".dta", ".sav", ".sas7bdat", ".rds", ".rdata", ".sqlite"): (
        "another program's table: save it as CSV or Parquet"
    ),
    (".npy", ".npz", ".safetensors", ".parquet", ".zst", ".7z", ".rar"): "a compressed file: unpack it first",
}
# Modules of this package that define a READER, in order of precedence. They are imported lazily, as the later ones
# import Arrow. The first group matches a file by its name, and the second by its content.
READERS_BY_NAME = ("arrays", "archives", "parquet", "json_lines")
READERS_BY_CONTENT = ("libsvm", "fasttext", "text_lines", "delimited")


def _reject_unsupported_format(path: Path, suffix: str) -> None:
    for suffixes, hint in UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise InputError(f"{path} is in a format that jaxlin does not read, {hint}")


def _require_readable_text(path: Path, options: ReadOptions) -> None:
    _reject_unsupported_format(path, text.get_format_suffix(path))
    lines = text.read_first_lines(path, options.encoding)
    if any("\0" in line for line in lines):
        raise text.create_encoding_error(path, options.encoding)
    if any(line.lower().startswith("@attribute") for line in lines):
        _reject_unsupported_format(path, ".arff")


def _match_reader(modules: tuple[str, ...], path: Path, options: ReadOptions, layout: Layout | None) -> Reader | None:
    readers = (importlib.import_module(f"jaxlin.data.readers.{module}").READER for module in modules)
    return next((reader for reader in readers if reader.matches_source(path, options, layout)), None)


def find_reader(path: Path, options: ReadOptions, layout: Layout | None) -> Reader:
    if not path.is_file() or path.stat().st_size == 0:
        raise InputError(f"{path} is empty" if path.is_file() else f"{path} is not a regular file")
    if reader := _match_reader(READERS_BY_NAME, path, options, layout):
        return reader
    _require_readable_text(path, options)
    reader = _match_reader(READERS_BY_CONTENT, path, options, layout)
    assert reader, "the reader of delimited text matches every file"
    return reader


def open_file(path: Path, options: ReadOptions, layout: Layout | None) -> Source:
    return find_reader(path, options, layout).open_source(path, options, layout)
