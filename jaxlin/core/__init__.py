"""The mathematics, as pure functions of arrays and pytrees. No module here imports the rest of the package."""
