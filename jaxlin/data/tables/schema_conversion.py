"""Conversion of encoded rows to a schema with different terms, categories or IDF weights."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from jaxlin.array_types import Matrix
from jaxlin.data import sparse
from jaxlin.data.dataset import Dataset
from jaxlin.data.preprocessing import tfidf
from jaxlin.data.schema import Column, Schema
from jaxlin.data.tables import assembly, columns
from jaxlin.data.tables.columns import ColumnValues
from jaxlin.data.tables.table_chunk import TableChunk
from jaxlin.errors import InputError

UNKNOWN_CATEGORY = "\0"


def _recover_cells(column: Column, block: Matrix) -> pa.Array:
    """Inverts the encoding of a scalar or categorical column, given its features `block`."""
    if column.categories is None:
        return pa.array(sparse.to_dense(block)[:, 0].astype(float), from_pandas=True)
    codes = np.nan_to_num(block @ np.arange(1.0, column.width + 1)).astype(int)
    return pa.array([UNKNOWN_CATEGORY, *column.categories]).take(codes)


def _convert_column(source: Column, target: Column, block: Any, cells: pa.ChunkedArray | None) -> ColumnValues:
    """Returns the values of column `target`, given the features `block` and any original `cells` of `source`."""
    if source.is_numeric and target.is_numeric and source.length == target.length:
        return sparse.to_dense(block)
    if source.words and target.words:
        return tfidf.convert_features(block.tocsr(), source.words, target.words, cells)
    if cells is None and (source.words or source.length > 1):
        raise InputError(f"column {target.name!r} has another type or length than in training")
    table = pa.table({target.name: _recover_cells(source, block) if cells is None else cells})
    return columns.encode_column(TableChunk(table, "the dataset"), target)[0]


def convert_rows(data: Dataset, schema: Schema) -> Dataset:
    """Returns `data` encoded with `schema`. Every column of `schema` must be in `data.schema`."""
    assert data.schema
    x = data.x.tocsc() if sparse.is_sparse(data.x) else data.x
    sources = {column.name: (column, features) for column, features in data.schema.iter_slices()}
    encoded = []
    for target in schema.columns:
        source, features = sources[target.name]
        encoded.append((target, _convert_column(source, target, x[:, features], data.cells.get(target.name))))
    return dataclasses.replace(data, x=assembly.build_feature_matrix(encoded, np.inf), schema=schema)


def _extend_column(column: Column, cells: pa.ChunkedArray) -> Column:
    if column.words:
        return dataclasses.replace(column, words=tfidf.extend_vocabulary(column.words, cells))
    return columns.extend_categories(column, cells)


def extend_schema(schema: Schema, rows: Dataset) -> Schema:
    """Returns `schema` with the additional terms and categories of `rows`."""
    extended = (
        _extend_column(column, rows.cells[column.name]) if column.name in rows.cells else column
        for column in schema.columns
    )
    return schema._replace(columns=tuple(extended))
