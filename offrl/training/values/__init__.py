"""Fitting a policy's value to logged episodes. Training uses it to choose a checkpoint, and `estimate` builds on it."""
