"""The rules by which the name of a file, directory, array or cell denotes a split.

They extend those of Hugging Face `datasets` to any letter case, to camel case, and to words such as `testset`.
"""

import collections
import re
import unicodedata
from collections.abc import Mapping

from jaxlin.data.dataset import format_omission
from jaxlin.errors import InputError, format_items

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
UNLABELED = "unlabeled"  # Recognized so that it becomes neither a class nor training rows.
KEYWORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "val", "dev"),
    TEST: ("test", "testing", "eval", "evaluation"),
    UNLABELED: ("unlabeled", "unlabelled", "unsupervised", "unsup"),
}
GENERIC_WORDS = ("set", "data", "split", "images", "files")
_SPLIT_BY_WORD = {
    keyword + suffix: split
    for split, keywords in KEYWORDS.items()
    for keyword in keywords
    for suffix in ("", *GENERIC_WORDS)
}


def split_words(name: str) -> list[str]:
    """Returns the lower-case words of a name. Digits, punctuation, spaces and camel case delimit them."""
    delimited_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", delimited_name.casefold())


def find_splits(name: str) -> set[str]:
    """Returns the splits whose keywords are words of `name`."""
    return {_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD}


def parse_split(name: str) -> str | None:
    """Returns the split that `name` denotes, or None. Raises InputError if it denotes several."""
    splits = find_splits(name)
    if len(splits) > 1:
        raise InputError(f"the name {name!r} denotes several splits, {format_items(sorted(splits))}; rename it")
    return min(splits, default=None)


def is_split_name(name: str) -> bool:
    """Returns whether `name` denotes a split and nothing else: `test_set2` does, and `test_tube` does not."""
    specific_words = [word for word in split_words(name) if word not in GENERIC_WORDS]
    return len(specific_words) == 1 and specific_words[0] in _SPLIT_BY_WORD


def group_by_split[Item](splits: Mapping[Item, str | None]) -> tuple[dict[str, list[Item]], tuple[str, ...]]:
    """Groups the files or other items of a data source by split.

    Args:
      splits: For each item, the split that its name denotes, or None.

    Returns:
      The items of each split, and a note on the unused ones. Items without a split form the training split, unless
      another item's name denotes that split.
    """
    groups: dict[str | None, list[Item]] = collections.defaultdict(list)
    for item, split in splits.items():
        groups[split].append(item)
    if TRAIN not in groups and None in groups:
        groups[TRAIN] = groups.pop(None)
    if groups.keys() == {UNLABELED}:
        groups[TRAIN] = groups.pop(UNLABELED)
    unused = [str(item) for split in (None, UNLABELED) for item in groups.get(split, ())]
    notes = (format_omission(format_items(unused, 3), "not in the train, validation or test split"),) if unused else ()
    return {split: groups[split] for split in (TRAIN, VALIDATION, TEST) if split in groups}, notes
