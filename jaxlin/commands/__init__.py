"""The command-line interface. Each command's module has `define_flags` and `run`."""
