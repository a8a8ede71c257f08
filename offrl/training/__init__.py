"""Training a model: the entry points, and the one loop that they share.

`train`, `finetune` and `resume` read their arguments into a `request`, which becomes the run's record. `launch` has
`build` make the model, and hands the `loop` its `phases` and `evaluators`. Online, `explorer` acts and `experience`
learns. An `agent` is built in the same way, and leaves the loop to its user. `distributed` is only for torchrun.
"""
