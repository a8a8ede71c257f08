"""From a log to a better policy and a verdict on it.

- `steps` does the work, by calling `convert`, `check`, `split`, `train` and `estimate`.
- `candidates` lists what to train, and picks among the results.
- `verdict` says what the estimate and the warnings allow one to conclude.
- `segments` finds for whom the policy acts differently.
"""
