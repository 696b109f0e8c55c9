"""`solve`: runs the core solver on batches of folds, along a regularization path."""
