"""Conversion of tabular data to a schema and a feature matrix."""
