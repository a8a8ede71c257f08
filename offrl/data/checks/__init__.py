"""Verifying a dataset, and finding what is sound but may be a mistake."""
