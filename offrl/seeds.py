"""Independent seeds for every use of randomness, all from the one that the user gives."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Derive a 63-bit seed. Different purposes never share a stream, so evaluation cannot meet training's seeds."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
