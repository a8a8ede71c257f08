"""What the formats share: reading and writing arrays in HDF5 and `.npz` files, a block at a time."""
