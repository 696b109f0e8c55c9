"""Fits the terms, idf, categories and imputation values of a sparse table to one split's training rows.

The transformed matrix has the sparsity pattern of the original, with zeros for features absent from training.
So all splits of a table have one shape, and share compiled programs and warm starts.
"""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from jaxlin.data import sparse
from jaxlin.data.preprocessing import tfidf
from jaxlin.data.scaling import find_used_features, fit_sparse_fill
from jaxlin.data.schema import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class TableState:
    schema: Schema  # With the idf of the training rows.
    is_used: np.ndarray  # Whether each feature occurs in the training rows, shape [D].
    fill: np.ndarray  # The imputation values, shape [D].


def fit_state(x: csr_array, schema: Schema, row_counts: np.ndarray, weights: np.ndarray) -> TableState:
    """Fits the idf, the feature mask and the imputation values to the training rows.

    Args:
      x: The features of all rows under `schema`, shape [N, D].
      schema: The table's columns.
      row_counts: How many times each row counts in training, shape [N].
      weights: The training sample weights, shape [N].
    """
    idf = tfidf.compute_idf(x, row_counts)
    columns = tuple(
        dataclasses.replace(column, words=dataclasses.replace(column.words, idf=idf[features]))
        if column.words
        else column
        for column, features in schema.iter_slices()
    )
    is_used = find_used_features(x, schema, weights[None])[0]
    return TableState(schema._replace(columns=columns), is_used, fit_sparse_fill(x, schema, weights))


def transform_rows(x: csr_array, schema: Schema, state: TableState) -> csr_array:
    """Converts features `x` [N, D] that were encoded with `schema` to the encoding of `state`."""
    values = sparse.impute_missing(x, state.fill).data * state.is_used[x.indices]
    for (source, features), target in zip(schema.iter_slices(), state.schema.columns, strict=True):
        if source.words and target.words:
            is_in_column = (x.indices >= features.start) & (x.indices < features.stop)
            factors = np.zeros(x.shape[1])
            factors[features] = target.words.idf / source.words.idf
            values = np.where(is_in_column, tfidf.scale_rows(sparse.replace_values(x, values), factors).data, values)
    return sparse.replace_values(x, values)
