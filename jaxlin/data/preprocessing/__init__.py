"""Table features that are fitted to the training rows: vocabularies, categories and imputation."""
