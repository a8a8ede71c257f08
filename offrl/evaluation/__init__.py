"""Judging trained policies."""
