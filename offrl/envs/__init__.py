"""The code that makes, steps and records Gymnasium environments.

`choice` holds what a user says about an environment, `make` makes it, and `wrapping` puts the user's wrappers on it.
`steppers` steps several at once, each as a *lane*. `casts`, `guards` and `ale` keep a stepper's values true where a
cast, a vector environment or ALE would change them. `behaviours` chooses actions when collecting. `recorder` writes the
steps to a store, and `recording` does so from the user's own loop. `history` remembers open episodes, so that a run can
resume in the middle of one.
"""
