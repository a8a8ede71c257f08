"""Measures trained policies.

- `evaluate` plays episodes in an environment, and `video` films one.
- `estimate` does without an environment, by way of `offrl.estimators`. `candidates` finds the policies and fits the
  data to them, and `ranking` puts their estimates in order.
"""
