"""Reads and writes other tools' datasets, one format a file. `detect.py` lists them, and says how to add one."""
