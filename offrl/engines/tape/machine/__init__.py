"""The compiled machine that runs a tape. It serves every model, and Numba compiles it anew after any edit here.

`interpreter` hands each instruction to the kernel for its kind. A name that ends in `_at` is an address.
"""
