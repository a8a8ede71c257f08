"""Independent seeds for every use of randomness, all from the one that the user gives."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed. Different purposes never share a stream, so evaluation cannot meet training's seeds."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()) >> 1
