"""Batches: sampling rows, n-step windows, the ring buffer."""
