"""A table's columns, and the encoding of each as features."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """The terms (unigrams and bigrams) of a text column, with their inverse document frequencies."""

    terms: tuple[str, ...]
    idf: np.ndarray
    tokenizer: str  # A key of TOKENIZERS.

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {term: index for index, term in enumerate(self.terms)}

    def find_terms(self, terms: Sequence[str]) -> np.ndarray:
        """Returns the index of each of `terms`, or -1."""
        return np.fromiter((self._indices.get(term, -1) for term in terms), int, len(terms))


@dataclasses.dataclass(frozen=True)
class Column:
    """A table column and its encoding as features.

    Attributes:
      name: The column name.
      categories: The categories of a one-hot encoded column, or None for numbers and text.
      length: The number of values per cell, which exceeds 1 for a list column.
      unit: The suffix of each number, such as "mm" in "39.2 mm".
      words: The vocabulary of a text column.
      sparse: Whether the features are stored in a sparse matrix.
    """

    name: str
    categories: tuple[str, ...] | None = None
    length: int = 1
    unit: str = ""
    # The run fingerprint omits these two fields, because the features reflect them.
    words: Vocabulary | None = dataclasses.field(default=None, repr=False)
    sparse: bool = dataclasses.field(default=False, repr=False)

    @property
    def is_numeric(self) -> bool:
        return self.categories is None and self.words is None

    @property
    def width(self) -> int:
        """The feature count."""
        if self.words:
            return len(self.words.terms)
        return self.length if self.categories is None else len(self.categories)

    def select_features(self, is_used: np.ndarray) -> "Column":
        """Returns this column with only the terms or categories that `is_used` marks."""
        if is_used.all():
            return self
        if self.words:
            terms = tuple(itertools.compress(self.words.terms, is_used))
            return dataclasses.replace(self, words=Vocabulary(terms, self.words.idf[is_used], self.words.tokenizer))
        return dataclasses.replace(self, categories=tuple(itertools.compress(self.categories or (), is_used)))

    def get_feature_names(self) -> list[str]:
        if self.words:
            return [f"{self.name}: {term}" for term in self.words.terms]
        if self.categories is not None:
            return [f"{self.name}={category}" for category in self.categories]
        return [self.name] if self.length == 1 else [f"{self.name}[{index}]" for index in range(self.length)]


class Schema(NamedTuple):
    """The columns and parsing settings of a training table, so that new tables are encoded identically."""

    columns: tuple[Column, ...]
    label: str
    header: tuple[str, ...]  # All column names of the training file, in order.
    decimal_comma: bool = False

    @property
    def sparse(self) -> bool:
        return any(column.sparse for column in self.columns)

    @property
    def single_text_column(self) -> str | None:
        """The name of the only feature column, if that is a text column."""
        return self.columns[0].name if len(self.columns) == 1 and self.columns[0].words else None

    def get_feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.get_feature_names()]

    @property
    def width(self) -> int:
        """The feature count."""
        return sum(column.width for column in self.columns)

    def iter_slices(self) -> Iterator[tuple[Column, slice]]:
        """Yields each column with the indices of its features."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start + column.width)
            start += column.width

    def select_features(self, is_used: np.ndarray) -> "Schema":
        columns = tuple(column.select_features(is_used[features]) for column, features in self.iter_slices())
        return self._replace(columns=columns)

    def get_numeric_mask(self) -> np.ndarray:
        """Returns whether each feature is numeric, as opposed to a category or a term, shape [D]."""
        return np.repeat([column.is_numeric for column in self.columns], [column.width for column in self.columns])
