"""Inference of each file's split and class in a directory tree with one file per example."""

import collections
import functools
import os
from collections.abc import Mapping
from pathlib import PurePath, PurePosixPath

import numpy as np

from jaxlin.data.split_names import TRAIN, find_splits, group_by_split, is_split_name, parse_split
from jaxlin.errors import InputError

FileLabels = dict[PurePosixPath, str | None]  # Each file's class.
Directory = tuple[str, ...]


def _find_split_directories(has_subdirectories: Mapping[str, bool]) -> dict[str, str | None]:
    """Returns the split of each sibling directory whose name denotes one.

    A directory that contains examples directly may be a class, such as `test_tube`, or `train` next to `bus`.
    """
    splits = {name: matches for name in has_subdirectories if (matches := find_splits(name))}
    are_all_splits = len(splits) == len(has_subdirectories) and len(set().union(*splits.values())) > 1
    exact_names = set(filter(is_split_name, splits))
    names = {name for name in splits if has_subdirectories[name] or are_all_splits}
    names |= {name for name in exact_names if splits[name] != {TRAIN}}
    if names or len(has_subdirectories) == 1:
        names |= exact_names
    return {name: parse_split(name) for name in names}


def _locate_directories(
    directories: set[Directory], is_archive: bool
) -> dict[Directory, tuple[str | None, str | None]]:
    """Returns the split and the class of each directory that contains examples."""
    children: dict[Directory, set[str]] = collections.defaultdict(set)
    for directory in directories:
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)
    root_depth = len(PurePath(os.path.commonpath([PurePath(*directory) for directory in directories])).parts)

    @functools.cache
    def get_splits_under(parent: Directory) -> dict[str, str | None]:
        return _find_split_directories({name: (*parent, name) in children for name in children[parent]})

    def find_split_depth(directory: Directory) -> int | None:
        depths = range(root_depth, len(directory))
        return next((depth for depth in depths if directory[depth] in get_splits_under(directory[:depth])), None)

    split_depths = {directory: find_split_depth(directory) for directory in directories}
    if all(depth is None for depth in split_depths.values()):
        # Only a common ancestor of all examples can denote a split. In an archive, such ancestors are not classes.
        root = next(iter(directories))[:root_depth]
        root_split_depths = (depth for depth in reversed(range(root_depth)) if is_split_name(root[depth]))
        split_depths = dict.fromkeys(directories, next(root_split_depths, None))
        root_depth = min(root_depth, max(map(len, directories)) - 1) if is_archive and root_depth else 0

    def locate_directory(directory: Directory) -> tuple[str | None, str | None]:
        if (depth := split_depths[directory]) is None:
            return None, next(iter(directory[root_depth:]), None)
        class_names = directory[depth + 1 :] + directory[root_depth:depth]  # As in train/cat/, or else cat/train/.
        return parse_split(directory[depth]), next(iter(class_names), None)

    return {directory: locate_directory(directory) for directory in directories}


def assign_files(names: list[PurePosixPath], is_archive: bool) -> tuple[dict[str, FileLabels], tuple[str, ...]]:
    """Returns the files of each split with their classes, and notes on files that are in no split.

    Directories denote the splits. If they put all files in one split, file names do, if each denotes one.
    """
    locations = _locate_directories({name.parts[:-1] for name in names}, is_archive)
    splits = {name: locations[name.parts[:-1]][0] for name in names}
    if len(set(splits.values())) == 1 and all(find_splits(name.stem) for name in names):
        splits = {name: parse_split(name.stem) for name in names}
    groups, notes = group_by_split(splits)
    return {split: {name: locations[name.parts[:-1]][1] for name in group} for split, group in groups.items()}, notes


def require_classes(labels: FileLabels) -> None:
    if unlabeled := [name for name, label in labels.items() if label is None]:
        raise InputError(f"each file must be in a subdirectory named for its class, but {unlabeled[0]} is not")


def get_labels(labels: FileLabels) -> np.ndarray | None:
    """Returns the class of each file, or None if any has none."""
    return None if None in labels.values() else np.array(list(labels.values()))
