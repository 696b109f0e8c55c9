"""Hyperparameter tuning: problem setup, cross-validation, the training drivers and model selection."""
