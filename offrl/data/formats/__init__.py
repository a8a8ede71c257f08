"""Other tools' datasets: one format a file, each with `read` and most with `write`."""
