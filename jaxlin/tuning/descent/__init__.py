"""Gradient descent with optax, for one trial or a grid search over eta and lam."""
