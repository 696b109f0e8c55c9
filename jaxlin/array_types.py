"""Type aliases for arrays. They are evaluated lazily, so importing them loads neither JAX nor SciPy."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import jax
    from scipy.sparse import csr_array

type DenseArray = np.ndarray | jax.Array
type SparseMatrix = csr_array
type Matrix = DenseArray | SparseMatrix  # Features, shape [rows, features].
type PyTree = Any  # Nested containers of arrays, as `jax.tree` defines them.
type JsonObject = dict[str, Any]
