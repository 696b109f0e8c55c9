"""The compiled part of a pass: applies a kernel to each block of one chunk and reduces the results over devices."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxlin.array_types import PyTree
from jaxlin.compilation.compiler_options import CallFrequency
from jaxlin.compilation.programs import cached_jit
from jaxlin.core.problem_batch import add_batch_axis, index_batch
from jaxlin.core.sparse_block import SparseBlock
from jaxlin.runtime.devices import DEVICE_AXIS, REPLICATED, SHARDED


class Reduction(NamedTuple):
    """An associative operation that combines the results of blocks, chunks and devices."""

    identity: float
    combine: Callable[[Array, Array], Array]
    all_reduce: Callable[[PyTree, str], PyTree]  # The same operation as a collective over a named axis.


SUM = Reduction(0, jnp.add, lax.psum)
MAXIMUM = Reduction(-jnp.inf, jnp.maximum, lax.pmax)


class DataPass(NamedTuple):
    """A map-reduce computation over all rows.

    Attributes:
      kernel: Computes `(sums, new_carry) = kernel(static, shared, x, per_row, carry)` for one block of rows.
      static: The kernel's compile-time argument.
      reduction: Combines the `sums` of the blocks.
      call_frequency: Selects the compiler's optimization level.
    """

    kernel: Callable[..., tuple[PyTree, PyTree]]
    static: Hashable = None
    reduction: Reduction = SUM
    call_frequency: CallFrequency = CallFrequency.LOW


class Chunk(NamedTuple):
    x: PyTree  # Dense rows, shape [devices * capacity, features], or a SparseBlock with a leading block axis.
    block_counts: Array  # The non-empty blocks of each shard, shape [devices].


def reduce_chunk(
    data_pass: DataPass, mesh: Mesh, shared: PyTree, chunk: Chunk, per_row: PyTree, carry: PyTree
) -> tuple[PyTree, PyTree]:
    """Applies a pass to one chunk, inside a traced function.

    Args:
      data_pass: The kernel and its reduction.
      mesh: The devices that hold the chunk's shards.
      shared: Inputs that are the same for all blocks, replicated on each device.
      chunk: The features.
      per_row: Read-only values of each row, with leaves of shape [blocks, ..., block_size].
      carry: State of each row that the kernel updates, in the same layout, or None.

    Returns:
      The reduced sums, replicated, and the updated carry.
    """
    kernel = jax.jit(functools.partial(data_pass.kernel, data_pass.static), inline=True)  # Traces the kernel only once.
    reduction = data_pass.reduction
    block_size = jax.tree.leaves(per_row)[0].shape[-1]

    def reduce_devices(sums: PyTree) -> PyTree:
        return reduction.all_reduce(sums, DEVICE_AXIS) if mesh.size > 1 else sums

    def reduce_shard(shared: PyTree, chunk: Chunk, per_row: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        is_sparse = isinstance(chunk.x, SparseBlock)
        if is_sparse and len(chunk.x.max_row_nnz) == 1:  # For one block, a loop would add a large gradient to zeros.
            sums, block_carry = kernel(shared, *index_batch((chunk.x, per_row, carry)))
            return reduce_devices(sums), add_batch_axis(block_carry)

        def apply_kernel(index: Array, carry: PyTree) -> tuple[PyTree, PyTree]:
            get_block = functools.partial(
                lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False
            )
            if is_sparse:
                x = jax.tree.map(get_block, chunk.x)
            else:
                x = lax.dynamic_slice_in_dim(chunk.x, index * block_size, block_size, allow_negative_indices=False)
            return kernel(shared, x, *jax.tree.map(get_block, (per_row, carry)))

        def accumulate_block(index: Array, loop_state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            sums, carry = loop_state
            block_sums, block_carry = apply_kernel(index, carry)
            set_block = functools.partial(
                lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False
            )
            return jax.tree.map(reduction.combine, sums, block_sums), jax.tree.map(set_block, carry, block_carry)

        sum_shapes, _ = jax.eval_shape(apply_kernel, jnp.int32(0), carry)
        sums = jax.tree.map(lambda leaf: lax.full(leaf.shape, reduction.identity, leaf.dtype), sum_shapes)
        sums, carry = lax.fori_loop(jnp.int32(0), chunk.block_counts[0], accumulate_block, (sums, carry))
        return reduce_devices(sums), carry

    if mesh.size > 1:
        in_specs = (REPLICATED, SHARDED, SHARDED, SHARDED)
        out_specs = (REPLICATED, SHARDED)
        reduce_shard = jax.shard_map(reduce_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return reduce_shard(shared, chunk, per_row, carry)


_REDUCE_CHUNK_PROGRAMS = {
    frequency: cached_jit(reduce_chunk, static_count=2, donate_argnums=(5,), call_frequency=frequency)
    for frequency in CallFrequency
}


def dispatch_chunk(
    data_pass: DataPass, mesh: Mesh, shared: PyTree, chunk: Chunk, per_row: PyTree, carry: PyTree
) -> tuple[PyTree, PyTree]:
    """Calls the compiled `reduce_chunk` from the host. `carry` is donated."""
    return _REDUCE_CHUNK_PROGRAMS[data_pass.call_frequency](data_pass, mesh, shared, chunk, per_row, carry)


@functools.partial(cached_jit, static_count=1)
def combine_sums(reduction: Reduction, left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(reduction.combine, left, right)


@functools.partial(cached_jit, static_count=1)
def pad_rows(row_count: int, x: Array) -> Array:
    return jnp.pad(x, ((0, row_count - len(x)), (0, 0)))


def concatenate_blocks(per_row: list[Array]) -> Array:
    """Joins one array per chunk, shape [blocks, ..., block_size], into shape [..., slots].

    A slot is an index into the padded rows of all chunks.
    """
    blocks = jnp.moveaxis(jnp.concatenate(per_row), 0, -2)
    return blocks.reshape(*blocks.shape[:-2], -1)


@functools.partial(cached_jit, static_count=1)
def gather_resident_rows(mesh: Mesh, chunks: list[Array], slots: Array) -> Array:
    """Returns the dense rows at `slots`, replicated, with shape [*slots.shape, features].

    Each device contributes the rows that it holds and zeros for the others, and an all-reduce sums the contributions.
    """

    def gather_from_shards(shards: list[Array], slots: Array) -> Array:
        capacity, feature_count = shards[0].shape
        dtype = jnp.uint8 if shards[0].dtype == bool else shards[0].dtype
        rows = jnp.zeros((*slots.shape, feature_count), dtype)
        for chunk_index, shard in enumerate(shards):
            is_local = slots // capacity == chunk_index * mesh.size + lax.axis_index(DEVICE_AXIS)
            rows = jnp.where(is_local[..., None], shard[slots % capacity].astype(dtype), rows)
        return lax.psum(rows, DEVICE_AXIS)

    in_specs = (SHARDED, REPLICATED)
    gather = jax.shard_map(gather_from_shards, mesh=mesh, in_specs=in_specs, out_specs=REPLICATED, check_vma=False)
    return gather(chunks, slots)
