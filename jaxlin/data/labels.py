"""Label validation, and the encoding of labels of any type as class indices."""

import contextlib
import datetime
import enum
import re
import unicodedata
from collections.abc import Hashable, Iterable

import numpy as np

from jaxlin.data.dataset import validate_row_values
from jaxlin.errors import InputError, format_items

MAX_CLASSES = 25_000
MAX_LABEL_CHARACTERS = 1000
MAX_FIXED_WIDTH_CHARACTERS = 64
BOOLEANS = {"false": False, "true": True}
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class LabelStrictness(enum.IntEnum):
    """How strictly to check that labels are classes, and not a continuous target or an identifier."""

    NONE = 0  # The caller has checked them.
    DEFAULT = 1
    STRICT = 2  # The label column was inferred.


def to_sortable_array(labels: np.ndarray) -> np.ndarray:
    """Converts object and variable-width string arrays to a sortable dtype. Raises InputError for mixed types.

    Long strings keep the object dtype, because a fixed-width dtype would pad every row to the longest.
    """
    if labels.dtype.kind not in "OT":
        return labels
    values = labels.tolist()
    value_types = set(map(type, values))
    is_text_type = [issubclass(value_type, str) for value_type in value_types]
    if all(is_text_type):
        max_length = max(map(len, values), default=0)
        return np.array(values, str if max_length <= MAX_FIXED_WIDTH_CHARACTERS else object)
    if any(is_text_type) or (array := np.array(values)).dtype == object or array.ndim != 1:
        type_names = ", ".join(sorted(value_type.__name__ for value_type in value_types))
        raise InputError(f"labels must be all text or all numbers, with none missing; these hold {type_names}")
    return array


def _is_continuous_or_identifier(classes: np.ndarray, counts: np.ndarray, strictness: LabelStrictness) -> bool:
    """Returns whether the distinct labels `classes`, which occur `counts` times, are implausible as classes.

    Many classes of about one row each are plausible if they are text, consecutive integers, or a balanced few-shot set.
    """
    if classes.dtype.kind == "f" and (classes % 1 != 0).any():
        return len(classes) > min(20, counts.sum() / 2)
    if len(classes) <= max(20, counts.sum() / 2):
        return False
    if strictness == LabelStrictness.STRICT:
        return True
    if classes.dtype.kind not in "iuf":
        return False
    value_range = float(classes[-1]) - float(classes[0])
    return value_range > len(classes) and (value_range > MAX_CLASSES or counts.min() < counts.max())


def find_classes(labels: np.ndarray, strictness: LabelStrictness) -> np.ndarray:
    """Validates `labels`, and returns their sorted distinct values in a dtype that can be saved without pickle."""
    if labels.dtype.kind in "fc" and not np.isfinite(labels).all():
        raise InputError(f"the label in row {np.argmin(np.isfinite(labels))} (from 0) is NaN or infinite")
    classes = np.unique(labels)
    if len(classes) == 0:
        raise InputError("no row has a label")
    if len(classes) == 1:
        raise InputError(f"there is only one class, {format_items(classes.tolist())}; a classifier needs two")
    if (
        strictness != LabelStrictness.NONE
        and len(classes) > min(20, len(labels) / 2)
        and _is_continuous_or_identifier(*np.unique(labels, return_counts=True), strictness)
    ):
        raise InputError(
            f"the labels look like a continuous target or an identifier, not classes: {len(classes):,} "
            f"different values in {len(labels):,} rows, such as {format_items(classes[:3].tolist())}"
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{len(classes):,} classes is past the limit of {MAX_CLASSES:,}")
    if classes.dtype != object:
        return classes
    if len(longest := max(classes, key=len)) > MAX_LABEL_CHARACTERS:
        raise InputError(
            f"the label {format_items([longest])} is past the limit of {MAX_LABEL_CHARACTERS:,} characters"
        )
    return classes.astype(str)


def encode_labels(
    labels: np.ndarray, strictness: LabelStrictness = LabelStrictness.DEFAULT
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted classes [C], and each label's int32 index into them [N]."""
    labels = to_sortable_array(labels)
    classes = find_classes(labels, strictness)
    return classes, np.searchsorted(classes, labels).astype(np.int32)


def normalize_text(text: str) -> str:
    """Normalizes letter case, Unicode form (NFKC) and whitespace, and removes a trailing period."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return " ".join(words).removesuffix(".") or text.strip()


def merge_spellings(texts: list[str], counts: np.ndarray) -> list[str]:
    """Replaces each of `texts`, which occur `counts` times, by the most frequent one with the same normalized form.

    If every text is a code of up to two characters, such as a and A or the genotypes Aa and aa, none is replaced.
    """
    if max(map(len, texts), default=0) <= 2:
        return texts
    ascending_order = np.argsort(-counts, kind="stable")[::-1]
    most_frequent = {normalize_text(texts[index]): texts[index] for index in ascending_order}
    return [most_frequent[normalize_text(text)] for text in texts]


def normalize_value(label: Hashable) -> Hashable:
    """Returns a key for a label or category that is independent of the file format.

    3, 3.0 and "3" have the same key, and "03" has another. A date has the same key as the timestamp of its midnight.
    """
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if not isinstance(label, str):
        return label
    if re.match(r"\s*0\d", label):
        return label.strip()
    if ISO_DATE.match(label):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(label)
    try:
        # Above 2**53, different integers can round to the same float.
        return int(label) if label.strip().isdecimal() else float(label)
    except ValueError:
        text = normalize_text(label)
        return BOOLEANS.get(text, text)


def match_labels(labels: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, list[Hashable]]:
    """Looks labels up among known classes: exactly, and then by `normalize_value` if that keeps all classes distinct.

    Args:
      labels: The labels to look up, shape [N].
      classes: The known classes, shape [C].

    Returns:
      Each label's class index or -1, shape [N], and the distinct labels that match no class.
    """
    unique_labels, inverse = np.unique(to_sortable_array(labels), return_inverse=True)
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    index_by_key = {normalize_value(label): index for label, index in index_by_label.items()}
    if len(index_by_key) != len(index_by_label):
        index_by_key = {}
    indices = np.array(
        [index_by_label.get(label, index_by_key.get(normalize_value(label), -1)) for label in unique_labels.tolist()],
        int,
    )
    return indices[inverse], unique_labels[indices < 0].tolist()


def create_unknown_labels_error(labels: Iterable[object], classes: np.ndarray) -> InputError:
    return InputError(
        f"cannot score: none of the labels ({format_items(labels)}) "
        f"is a class of the model ({format_items(classes.tolist())})"
    )


def to_json_values(classes: np.ndarray) -> list[str | float]:
    if classes.dtype.kind == "S":
        return np.char.decode(classes, errors="replace").tolist()
    return (classes if classes.dtype.kind in "biufU" else classes.astype(str)).tolist()


def validate_groups(groups: object, row_count: int) -> np.ndarray | None:
    """Returns one group identifier per row, or None. Spellings of text identifiers are merged, as for categories."""
    if groups is None:
        return None
    identifiers = to_sortable_array(validate_row_values(groups, row_count, "groups"))
    if identifiers.dtype.kind not in "OU":
        return identifiers
    texts, inverse, counts = np.unique(identifiers, return_inverse=True, return_counts=True)
    merged_texts = merge_spellings([text.strip() for text in texts.tolist()], counts)
    return to_sortable_array(np.array(merged_texts, object))[inverse]
