"""Ways to run a step: a function of named tensors with fixed shapes, which changes state only in place."""
