"""Pieces that learners are built from."""
