"""Random numbers that are a hash of a key and a counter.

NumPy's generators will not do: they cannot give a slice of a permutation without holding all of it.
"""

import numpy as np

from offrl.pointers import compiled

HASH_TO_FRACTION = 2.0**-53  # scales a hash to 0 <= x < 1
FEISTEL_ROUNDS = 6
FEWEST_FEISTEL_BITS = 6


@compiled()
def hash_counter(key: int, counter: int) -> int:
    """Return 53 random bits, by the output function of SplitMix64 (Steele et al., 2014)."""
    z = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11))  # type: ignore[return-value]


@compiled()
def draw_uniform(key: int, start: int, size: int, out: np.ndarray) -> None:
    """Fill `out` with independent draws from `range(size)`, beginning at the counter `start`."""
    for i in range(len(out)):
        out[i] = min(int(hash_counter(key, start + i) * HASH_TO_FRACTION * size), size - 1)


@compiled(inline="always")
def _feistel(key: int, bits: int, value: int) -> int:
    """Map `value` by a random permutation of the numbers of so many `bits`."""
    right_bits = bits >> 1
    for turn in range(FEISTEL_ROUNDS):
        left_bits = bits - right_bits
        right = value & ((1 << right_bits) - 1)
        noise = hash_counter(key, right * 8 + turn) & ((1 << left_bits) - 1)
        left = (value >> right_bits) ^ noise
        value = (right << left_bits) | left  # the halves change places
        right_bits = left_bits
    return value


@compiled()
def permute(key: int, epoch: int, start: int, size: int, out: np.ndarray) -> None:
    """Fill `out` with the slice from `start` of an epoch's permutation of `range(size)`, without holding all of it.

    A Feistel network permutes a power of two; values outside the range go through it again (cycle walking).
    Each pass is free of branches, so that it runs on vectors.
    """
    epoch_key = hash_counter(key, epoch)
    bits = FEWEST_FEISTEL_BITS
    while 1 << bits < size:
        bits += 1

    # The first `pending` of `values` are still to be mapped, and `places` says where in `out` each belongs.
    places = np.arange(len(out))
    values = np.arange(start, start + len(out))
    pending = len(out)
    while pending:
        for i in range(pending):
            values[i] = _feistel(epoch_key, bits, values[i])
        outside = 0
        for i in range(pending):
            place = places[i]
            value = values[i]
            out[place] = value
            places[outside] = place
            values[outside] = value
            outside += value >= size
        pending = outside
