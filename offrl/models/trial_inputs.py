"""Made-up inputs of an update, to trace and try engines with before there are real ones."""

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.models.model import Model


def example_inputs(model: Model) -> Columns:
    """Make up inputs for two updates."""
    rng = np.random.default_rng(0)
    needs = model.needs()
    shape = (2, needs.rows, needs.sequence_length) if needs.sequence_length else (2, needs.rows)
    fields: Columns = {}
    for prefix in ("", "next_"):
        fields |= {prefix + name: part for name, part in model.example_state(shape, rng).items()}
        fields[f"{prefix}action"] = model.actions.example(shape, rng)
        if model.chunk > 1:
            fields[f"{prefix}action"] = model.actions.example((*shape, model.chunk), rng).reshape(*shape, -1)
    if model.schema.has_mask:
        np.put_along_axis(fields["action_mask"], fields["action"][..., None], True, axis=-1)
    for name in ("reward", "discount", "weight", *model.learner.ROLLOUT_INPUTS):
        fields[name] = rng.random(shape, np.float32)
    fields["has_next_action"] = rng.random(shape) < 0.9
    fields["truncated"] = rng.random(shape) < 0.1
    fields["index"] = np.zeros((2, needs.rows), np.int64)

    if needs.favor_best:
        fields["episode_weight"] = rng.random((2, needs.rows), np.float32)
    if needs.returns_to_go:
        fields["return_to_go"] = rng.random(shape, np.float32)
    if needs.sequence_length:
        fields["step"] = np.zeros(shape, np.int64) + np.arange(needs.sequence_length)
        fields["valid"] = fields["step"] <= rng.integers(needs.sequence_length, size=(*shape[:2], 1))
        fields["last_action"] = model.actions.example(shape, rng)
        fields["last_reward"] = rng.random(shape, np.float32)
    if model.learner.USES_NOISE:
        fields["noise"] = rng.standard_normal((2, needs.rows, model.learner.task.action_size), np.float32)
    fields["progress"] = np.array([0.0, 0.3], np.float32)
    return fields
