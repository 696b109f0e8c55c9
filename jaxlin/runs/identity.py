"""A run's identity: JSON values for everything that determines its result."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxlin.array_types import DenseArray, JsonObject
from jaxlin.compilation.cache_key import hash_traced_function
from jaxlin.core import descent
from jaxlin.core.losses.custom_loss import CustomLoss
from jaxlin.core.losses.interface import Loss
from jaxlin.core.objective import Params
from jaxlin.data.dataset import Dataset, Layout
from jaxlin.data.labels import to_sortable_array
from jaxlin.data.scaling import iter_row_slices
from jaxlin.data.sparse import is_sparse
from jaxlin.data.tensors import to_numpy
from jaxlin.options import DescentOptions
from jaxlin.tuning import cross_validation
from jaxlin.tuning.problem import Problem

# These change how a run is executed, not its result, so they may differ when it resumes.
EXECUTION_OPTIONS = ("devices", "memory_gb")


def _serialize_layout(layout: Layout) -> str:
    """This text is part of the run directory's format: stored runs are recognized by its hash."""
    images = schema = None
    if layout.images:
        images = f"Images(shape={layout.images.shape!r}, channels_first={layout.images.channels_first!r})"
    if layout.schema:
        columns = [
            f"Column(name={column.name!r}, categories={column.categories!r}, length={column.length!r}, "
            f"unit={column.unit!r})"
            for column in layout.schema.columns
        ]
        schema = (
            f"Schema(columns=({', '.join(columns)}{',' * (len(columns) == 1)}), label={layout.schema.label!r}, "
            f"header={layout.schema.header!r}, decimal_comma={layout.schema.decimal_comma!r})"
        )
    return f"Layout(features={layout.features!r}, images={images}, schema={schema}, first_index={layout.first_index!r})"


def compute_fingerprint(data: Dataset) -> str:
    """Returns a SHA-256 hash of everything in `data` that a result depends on."""
    digest = hashlib.sha256(_serialize_layout(data.layout).encode())
    for column in data.schema.columns if data.schema else ():
        if column.words:
            digest.update("\n".join((column.words.tokenizer, *column.words.terms)).encode())
    # `is_mostly_zeros` changes the default scaling, so equal dense values can give different results.
    if data.is_mostly_zeros and not is_sparse(data.x):
        digest.update(b"mostly zeros")
    for split in filter(None, (data, data.test, *data.extra_tests, data.validation)):
        layers = split.layers if isinstance(split.layers, dict) else {"": split.x}
        for name, x in layers.items():
            digest.update(f"{name}{x.shape} {x.dtype}".encode())
            blocks = (x.data, x.indices, x.indptr) if is_sparse(x) else (x[rows] for rows in iter_row_slices(x, 2**22))
            for block in blocks:
                digest.update(np.ascontiguousarray(block).view(np.uint8).data)
        digest.update(b"validation" * (split is data.validation))
        if split.label_mask is not None and not split.label_mask.all():
            digest.update(split.label_mask.tobytes())
        for values in (split.y, split.groups):
            values = np.empty(0) if values is None else to_sortable_array(values)
            digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
            digest.update(b"boolean" * (values.dtype == bool))  # Their bytes equal those of small integers.
    # A refit also learns the terms and categories that only the validation rows have.
    for cells in data.validation.cells.values() if data.validation else ():
        digest.update(repr(cells.to_pylist()).encode())
    return digest.hexdigest()


def hash_arrays(arrays: Iterable[DenseArray]) -> str:
    digest = hashlib.sha256()
    for array in map(to_numpy, arrays):
        digest.update(f"{array.shape} {array.dtype}".encode() + array.tobytes())
    return digest.hexdigest()


def _describe_loss(loss: Loss, class_count: int, is_descent: bool) -> str:
    if not isinstance(loss, CustomLoss):
        return repr(loss)
    scores = jax.ShapeDtypeStruct((class_count + 1, class_count), np.float32)
    labels = jax.ShapeDtypeStruct((class_count + 1,), np.int32)

    def call_methods(scores: jax.Array, labels: jax.Array, duals: jax.Array) -> list[jax.Array]:
        if is_descent:
            return [loss.value(scores, labels)]
        results = [loss.value(scores, labels), loss.conjugate(duals), loss.room(duals)]
        return results if loss.smooth else [*results, loss.smoothed_duals(scores, labels, duals, duals[:, :1])]

    attributes = loss.has_probabilities, loss.margin, loss.lam_factor, loss.steepness(class_count)
    return f"{loss.name} {attributes} {hash_traced_function(call_methods, scores, labels, scores)}"


def _describe_optimizer(problem: Problem, options: DescentOptions) -> str:
    config = descent.DescentConfig(
        problem.objective_config, descent.wrap_optimizer(options.optimizer), options.schedule
    )
    scalar = jax.ShapeDtypeStruct((), np.float32)
    params = Params(
        jax.ShapeDtypeStruct(problem.shape, np.float32), jax.ShapeDtypeStruct(problem.shape[:1], np.float32)
    )

    def take_first_step(params: Params, value: jax.Array) -> descent.DescentState:
        shared_params = descent.SharedParams(value, value)
        state = descent.init_state(config, shared_params, params, value, value)
        return descent.take_step(config, shared_params, state, value, params, lambda trial: trial.w.sum())

    return f"custom {hash_traced_function(take_first_step, params, scalar)}"


def describe_options(problem: Problem) -> JsonObject:
    """Returns the options as JSON values. A custom loss or optimizer is described by a hash of its trace."""
    options = problem.options
    names = [field.name for field in dataclasses.fields(options) if field.name not in EXECUTION_OPTIONS]
    values = {name: getattr(options, name) for name in names}
    values["features"] = None if options.features == "pixels" else options.features  # As in runs that predate it.
    values["precision"] = options.precision or "float32"  # The default's results have float32 accuracy.
    if not isinstance(options.loss, str):
        values["loss"] = _describe_loss(problem.loss, len(problem.classes), isinstance(options, DescentOptions))
    if isinstance(options, DescentOptions) and not isinstance(options.optimizer, str):
        values["optimizer"] = _describe_optimizer(problem, options)
    if not isinstance(options.folds, int | None):
        splits = cross_validation.create_requested_splits(problem) or ()
        values["folds"] = hash_arrays(mask for split_masks in splits for mask in split_masks)
    if isinstance(options.class_weight, Mapping):
        values["class_weight"] = {str(label): float(factor) for label, factor in options.class_weight.items()}
    return values
