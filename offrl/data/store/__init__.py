"""Stores on disk: reading, writing and mapping them, in HDF5 or Zarr."""
