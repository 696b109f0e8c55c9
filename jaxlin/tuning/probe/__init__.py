"""Linear probes over layers, shot counts, seeds and shuffled-label controls. The entry point is in `search.py`."""
