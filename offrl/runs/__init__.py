"""The run folder on disk: its record, checkpoints and metrics."""
