"""Estimating what policies are worth from logged episodes alone."""
