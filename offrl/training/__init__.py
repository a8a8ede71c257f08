"""The one training loop, its settings, and the run folder that it writes.

- Entry points: `train`, `finetune`, `resume`, `agent`; and for readers of a run, `run` and `policy`.
- Before the loop: `settings`, `matching` and `planning` check the request and make a `plan`; `launch` builds it.
- The `loop` runs `phases`. Online, `explorer` acts and `experience` learns; `sources` feed batches to the `updater`.
- `model` wraps a learner, `actor` runs its policy on an engine, and `playing` scores it.
- Under torchrun, ranks find each other in `meeting`, and share batches as `parallel` says.
- On disk: `folder`, `checkpoints`, `packing`, `metrics`, `trackers`.
"""
