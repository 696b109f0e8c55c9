"""Compilation of the functions that the host calls, in parallel and with a cache on disk."""
