"""Free text as features: the sublinear TF-IDF of unigrams and bigrams, with L2-normalized rows.

Texts are tokenized once. The features under another vocabulary or idf follow from a column selection and a scaling,
because the normalization removes the unknown factor of each row.

References:
  Manning, Raghavan and Schütze, Introduction to Information Retrieval, 2008, chapter 6.
"""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from jaxlin.data import sparse
from jaxlin.data.dataset import MAX_FEATURES
from jaxlin.data.preprocessing.tokenizers import DEFAULT_TOKENIZER, TOKENIZERS
from jaxlin.data.schema import Vocabulary
from jaxlin.errors import InputError
from jaxlin.host import require_memory

# Peak memory usage while counting terms. BYTES_PER_CHARACTER is checked before the token and term counts are known.
BYTES_PER_CHARACTER = 12
BYTES_PER_TOKEN = 70
BYTES_PER_TERM = 140
TEXTS_PER_BATCH = 4096  # Bounds the tokens that are held as Python objects.


def _tokenize_texts(texts: pa.ChunkedArray, tokenizer: str) -> pa.ChunkedArray:
    texts = texts.fill_null("")
    batches = (texts[start : start + TEXTS_PER_BATCH].to_pylist() for start in range(0, len(texts), TEXTS_PER_BATCH))
    list_type = pa.list_(pa.string())
    arrays = [pa.array(list(map(TOKENIZERS[tokenizer], batch)), list_type) for batch in batches]
    return pa.chunked_array(arrays, list_type)


def _count_terms(texts: pa.ChunkedArray, tokenizer: str, budget: float = np.inf) -> tuple[list[str], csr_array]:
    """Returns the sorted unigrams and bigrams, and 1 + log(count) of each, shape [texts, terms]."""
    token_lists = _tokenize_texts(texts, tokenizer)
    rows = np.repeat(np.arange(len(texts), dtype=np.int32), pc.list_value_length(token_lists).to_numpy())
    tokens = pc.list_flatten(token_lists).dictionary_encode().combine_chunks()
    token_ids = tokens.indices.to_numpy()
    token_count = max(1, len(tokens.dictionary))
    # Bigrams skip tokens of one ASCII character, so that "lost a card" and "lost card" share a bigram.
    is_paired = (pc.binary_length(tokens.dictionary).to_numpy() > 1)[token_ids]
    paired_rows = rows[is_paired]
    paired_ids = token_ids[is_paired].astype(np.int64)
    is_pair = paired_rows[:-1] == paired_rows[1:]
    pairs = pa.array((paired_ids[:-1] * token_count + paired_ids[1:])[is_pair]).dictionary_encode()
    term_count = token_count + len(pairs.dictionary)
    required_bytes = BYTES_PER_TOKEN * len(token_ids) + BYTES_PER_TERM * term_count
    require_memory(f"a vocabulary of {term_count:,} words and word pairs", required_bytes, budget)
    pair_tokens = map(tokens.dictionary.take, np.divmod(pairs.dictionary.to_numpy(), token_count))
    terms = pa.concat_arrays([tokens.dictionary, pc.binary_join_element_wise(*pair_tokens, " ")])
    order = pc.sort_indices(terms).to_numpy()
    ranks = np.empty(len(terms), np.int32)
    ranks[order] = np.arange(len(terms))
    columns = ranks[np.concatenate([token_ids, pairs.indices.to_numpy() + token_count])]
    rows = np.concatenate([rows, paired_rows[1:][is_pair]])
    counts = csr_array((np.ones(len(rows), np.float32), (rows, columns)), (len(texts), len(terms)))
    return terms.take(order).to_pylist(), sparse.replace_values(counts, 1 + np.log(counts.data))


def scale_rows(x: csr_array, factors: np.ndarray) -> csr_array:
    """Multiplies each column by its factor, and normalizes the rows. Explicit zeros remain stored."""
    scaled = sparse.normalize_rows(sparse.replace_values(x, x.data * factors[x.indices]))
    return sparse.replace_values(x, scaled.data.astype(np.float32))


def compute_idf(x: csr_array, row_counts: np.ndarray) -> np.ndarray:
    """Returns each term's smoothed inverse document frequency, where row i of `x` counts `row_counts[i]` times."""
    document_counts = sparse.replace_values(x, x.data > 0).T @ row_counts.astype(float)
    return 1 + np.log((1 + row_counts.sum()) / (1 + document_counts))


def fit_texts(name: str, texts: pa.ChunkedArray, budget: float) -> tuple[Vocabulary, csr_array]:
    """Returns the vocabulary of all `texts` of the column `name`, and their features."""
    character_count = pc.sum(pc.utf8_length(texts)).as_py()
    require_memory(f"counting the words of {name!r}", BYTES_PER_CHARACTER * character_count, budget)
    terms, x = _count_terms(texts, DEFAULT_TOKENIZER, budget)
    if not terms:
        raise InputError(f"column {name!r} has no words; for codes, see --categories")
    if len(terms) > MAX_FEATURES:
        raise InputError(f"column {name!r} has {len(terms):,} words and pairs, past the limit of {MAX_FEATURES:,}")
    idf = compute_idf(x, np.ones(len(texts)))
    return Vocabulary(tuple(terms), idf, DEFAULT_TOKENIZER), scale_rows(x, idf)


def _select_terms(x: csr_array, columns: np.ndarray, column_idf: np.ndarray, vocabulary: Vocabulary) -> csr_array:
    """Returns the features under `vocabulary`, given each column's index in it (or -1) and its current idf."""
    known_columns = np.flatnonzero(columns >= 0)
    selection = csr_array(
        (1 / column_idf[known_columns], (known_columns, columns[known_columns])), (x.shape[1], len(vocabulary.terms))
    )
    return scale_rows(sparse.to_canonical_csr(x @ selection), vocabulary.idf)


def transform_texts(texts: pa.ChunkedArray, vocabulary: Vocabulary) -> csr_array:
    """Returns the features of `texts`. Terms outside the vocabulary are ignored."""
    terms, x = _count_terms(texts, vocabulary.tokenizer)
    return _select_terms(x, vocabulary.find_terms(terms), np.ones(len(terms)), vocabulary)


def convert_features(x: csr_array, source: Vocabulary, target: Vocabulary, texts: pa.ChunkedArray | None) -> csr_array:
    """Returns the features under `target` of rows whose features under `source` are `x`.

    Their `texts` are tokenized again only if `target` has terms that `source` lacks, or another tokenizer.
    """
    source_columns = source.find_terms(target.terms)
    if texts is not None and (source.tokenizer != target.tokenizer or (source_columns < 0).any()):
        return transform_texts(texts, target)
    target_columns = np.full(len(source.terms), -1)
    target_columns[source_columns[source_columns >= 0]] = np.flatnonzero(source_columns >= 0)
    return _select_terms(x, target_columns, source.idf, target)


def extend_vocabulary(vocabulary: Vocabulary, texts: pa.ChunkedArray) -> Vocabulary:
    """Adds the terms of `texts`. The idf is a placeholder, because each split recomputes it."""
    terms = sorted({*vocabulary.terms, *_count_terms(texts, vocabulary.tokenizer)[0]})
    return dataclasses.replace(vocabulary, terms=tuple(terms), idf=np.ones(len(terms)))
