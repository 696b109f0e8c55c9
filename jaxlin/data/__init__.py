"""Datasets, their readers, scaling and splits. Nothing here imports JAX."""
