"""Readers of data sources. `source.py` defines their interface, and `files.py` is the registry of file formats."""
