"""The files of a run directory: results, checkpoints and plots."""
