"""The trained classifier, its serialization, and its evaluation metrics."""
