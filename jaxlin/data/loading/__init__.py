"""Building a `Dataset` and its held-out sets from a data source or from a caller's objects."""
