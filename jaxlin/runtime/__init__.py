"""Device selection, data placement and passes over the rows in blocks."""
