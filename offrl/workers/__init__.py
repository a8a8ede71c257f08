"""Worker processes take jobs, on this machine or on a Ray cluster. Start with `pool.py`."""
