"""Spaces, stores and datasets. Nothing here imports torch."""
