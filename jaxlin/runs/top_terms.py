"""The terms with the largest weights for each class of a text model."""

import numpy as np

from jaxlin.model.classifier import Model

MAX_TERMS = 8

type WeightedTerms = list[tuple[str, float]]


def find_top_terms(model: Model) -> list[WeightedTerms]:
    """Returns each class's terms with the largest positive weights in descending order, or [] without text columns."""
    columns = model.layout.schema.columns if model.layout.schema else ()
    text_columns = [column for column in columns if column.words]
    if not text_columns:
        return []
    is_text_feature = np.repeat([column in text_columns for column in columns], [column.width for column in columns])
    feature_indices = np.flatnonzero(is_text_feature)
    if len(text_columns) > 1:
        terms = [name for column in text_columns for name in column.get_feature_names()]
    else:
        terms = [term for column in text_columns if column.words for term in column.words.terms]

    def select_terms(weights: np.ndarray) -> WeightedTerms:
        top_indices = np.argpartition(-weights, min(MAX_TERMS, len(weights)) - 1)[:MAX_TERMS]
        top_indices = top_indices[np.argsort(-weights[top_indices])]
        return [(terms[index], float(weights[index])) for index in top_indices if weights[index] > 0]

    return [select_terms(weights[feature_indices]) for weights in model.weights]
