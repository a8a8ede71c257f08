"""Worker processes that take jobs, on this machine or a Ray cluster."""
