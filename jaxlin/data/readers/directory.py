"""Directories of examples in class subdirectories, or of data files whose names denote their splits."""

import collections
import dataclasses
import functools
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa

from jaxlin.data import text
from jaxlin.data.dataset import Layout, format_omission
from jaxlin.data.readers import archives, class_directories, fasttext, files, members, tables
from jaxlin.data.readers.label_files import attach_labels
from jaxlin.data.readers.source import Source, SplitReader
from jaxlin.data.split_names import TRAIN, find_splits, group_by_split, is_split_name, parse_split, split_words
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError, format_items
from jaxlin.options import ReadOptions

# In order of preference, for a split that is stored in several formats.
DATA_SUFFIXES = (".parquet", ".pq", ".jsonl", ".ndjson", ".csv", ".tsv", ".npz", ".safetensors", ".npy", ".svm", ".txt")
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
HIVE_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")


class _SplitFiles(NamedTuple):
    shards: list[PurePosixPath]
    labels: PurePosixPath | None


def _get_format(name: PurePosixPath) -> str:
    """Returns the suffix of a file's format. A text file's suffix may be its split, as in `cooking.train`."""
    suffix = text.get_format_suffix(name)
    return ".txt" if is_split_name(suffix) else suffix


def _are_documents(root: Path, names: list[PurePosixPath], table_count: int, options: ReadOptions) -> bool:
    """Returns whether each of these .txt files is one example, and neither a shard nor a README for tables."""
    if len(names) <= table_count or fasttext.matches_source(root / names[0], options, None):
        return False
    splits, _ = class_directories.assign_files(names, is_archive=False)
    has_classes = len({label for labels in splits.values() for label in labels.values()} - {None}) > 1
    return has_classes or not (table_count or any(find_splits(name.stem) for name in names))


def _parse_shard_split(name: PurePosixPath) -> str | None:
    """Returns the split of the innermost path component that has one, except for `key=value` partition directories."""
    parts = (part for part in reversed(name.parts) if "=" not in part)
    return next(filter(None, map(parse_split, parts)), None)


def _select_files(names: list[PurePosixPath]) -> _SplitFiles:
    """Returns a file of features with its file of labels, or else the shards in one format."""
    label_names = [name for name in names if LABEL_WORDS.intersection(split_words(name.name))]
    if len(names) == 2 and len(label_names) == 1:
        return _SplitFiles([name for name in names if name not in label_names], label_names[0])
    by_suffix = collections.defaultdict(list)
    uncompressed = {name for name in names if name.suffix.lower() not in text.OPENERS}
    for name in names:
        if name in uncompressed or name.with_suffix("") not in uncompressed:  # Skip compressed duplicates.
            by_suffix[_get_format(name)].append(name)
    return _SplitFiles(by_suffix[min(by_suffix, key=DATA_SUFFIXES.index)], None)


def _read_shard(root: Path, name: PurePosixPath, options: ReadOptions, layout: Layout | None) -> Iterator[TableChunk]:
    """Yields the chunks of one file, with a column for each Hive partition in its path."""
    read_table_chunks = files.find_reader(root / name, options, layout).read_table_chunks
    if not read_table_chunks:
        raise InputError(f"{root / name} is no table, as the other data files in {root} are")
    for chunk in read_table_chunks(root / name, options, layout):
        table = chunk.table
        for key, value in HIVE_PARTITION.findall(name.as_posix()):
            if key not in table.column_names:
                cell = None if value == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(value)
                table = table.append_column(key, pa.repeat(pa.scalar(cell, pa.string()), len(table)))
        yield chunk._replace(table=table)


def _open_split_file(
    root: Path, shards: list[PurePosixPath], options: ReadOptions, layout: Layout | None
) -> SplitReader:
    """Opens a split in a non-tabular format, which must be a single file."""
    if len(shards) > 1:
        raise InputError(f"{root} has several files for one split, {format_items(map(str, shards))}; name one")
    splits = files.open_file(root / shards[0], options, layout).splits
    if len(splits) > 1:
        raise InputError(f"{root / shards[0]} has its own splits; name that file")
    return next(iter(splits.values()))


def _open_splits(root: Path, splits: dict[str, _SplitFiles], options: ReadOptions, layout: Layout | None) -> Source:
    first_files = next(iter(splits.values()))
    if first_files.labels:
        options = dataclasses.replace(options, labels=str(root / first_files.labels))
    if files.find_reader(root / first_files.shards[0], options, layout).read_table_chunks:
        readers = {
            split: tables.concatenate_readers([functools.partial(_read_shard, root, name) for name in shards])
            for split, (shards, _) in splits.items()
        }
        source = tables.open_table(readers, options, layout)
    else:
        source = Source(
            {split: _open_split_file(root, shards, options, layout) for split, (shards, _) in splits.items()}
        )
    label_paths = {split: str(root / labels) for split, (_, labels) in splits.items() if labels}
    return source._replace(
        splits={split: attach_labels(reader, label_paths.get(split)) for split, reader in source.splits.items()}
    )


def _open_data_files(root: Path, names: list[PurePosixPath], options: ReadOptions, layout: Layout | None) -> Source:
    groups, notes = group_by_split({name: _parse_shard_split(name) for name in names})
    splits = {split: _select_files(group) for split, group in groups.items()}
    used_names = {name for shards, labels in splits.values() for name in (*shards, labels)}
    if unused_names := [str(name) for group in groups.values() for name in group if name not in used_names]:
        notes += (format_omission(format_items(unused_names, 3), "their split is read from files of another format"),)
    if TRAIN in splits and len(shards := splits[TRAIN].shards) > 1:
        notes += (f"the train split is in {format_items(map(str, shards), 3)}",)
    source = _open_splits(root, splits, options, layout)
    return source._replace(notes=notes + source.notes)


def open_directory(root: Path, options: ReadOptions, layout: Layout | None) -> Source:
    """Opens `root` as the first kind that matches: CIFAR or IDX files, images, documents, or data files."""
    contents = members.list_directory(root)
    if source := archives.open_batches(contents, options):
        return source
    # Spark and Delta Lake prefix their metadata files with an underscore.
    names = [name for name in contents if _get_format(name) in DATA_SUFFIXES]
    names = [name for name in names if not any(part.startswith("_") for part in name.parts)]
    text_names = [name for name in names if name.suffix.lower() == ".txt"]
    # Examples may be accompanied by a metadata table, and a table by an image or a README.
    table_count = len(names) - len(text_names)
    source = archives.open_images(contents, is_archive=False, table_count=table_count)
    if not source and _are_documents(root, text_names, table_count, options):
        source = archives.open_documents(contents, is_archive=False)
    if source:
        return source
    if not names:
        raise InputError(f"{root} holds no CIFAR batches, IDX files, images, .txt files or data files")
    return _open_data_files(root, names, options, layout)
