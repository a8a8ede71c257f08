"""Updates of learners that are not built in, on the tape and on the eager engine, on one thread.

The two take turns, and are timed by the process's CPU time, so that other work on the machine counts for little.
"""

import sys
import time
from statistics import median

import numpy as np
import torch
from gymnasium.spaces import Box
from harness import ROOT, conclude, print_table

import offrl
from offrl.data.schema.schema import Schema
from offrl.learners.registry import find_algorithm
from offrl.models.model import Model
from offrl.models.settings import resolve
from offrl.models.trial_inputs import example_inputs
from offrl.models.updater import Updater

sys.path.insert(0, str(ROOT))
from examples.decision_transformer import DecisionTransformer

TURNS = 25
UPDATES = 10  # in a turn


class TenCritics(offrl.Learner):
    """The critics' update of SAC-N (An et al., 2021)."""

    ACTIONS = ("continuous",)

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.actor = self.make_network("actor", 2 * task.action_size)
        self.critics = self.make_ensemble(10)
        self.target = offrl.Target(self.critics)
        self.optimizer = self.make_optimizer(self.critics.parameters(), settings.lr)

    def forward(self, obs, mask):
        return offrl.TanhGaussian(self.actor(obs)).mode()

    def update(self, batch, inputs, variant):
        with torch.no_grad():
            next_action, log_prob = offrl.TanhGaussian(self.actor(batch.next_obs)).sample()
            next_value = self.target(batch.next_obs, next_action).amin(dim=0) - 0.2 * log_prob
            target = batch.reward + batch.discount * next_value
        loss = (self.critics(batch.obs, batch.action) - target).square().mean(dim=1).sum()
        self.optimizer.minimize(loss)
        self.target.follow(self.critics, 0.005)
        return {"loss": loss}


CASES = {  # the learner, observed values, actions, settings, and the least speed-up
    "Ten 64x64 critics": (TenCritics, 17, 6, {"hidden": (64, 64), "batch_size": 256}, 4),
    "Decision Transformer": (DecisionTransformer, 3, 1, {}, 1.5),
}


def make_updater(engine, learner, observed, actions, settings):
    algorithm = find_algorithm(learner)
    resolved = resolve(algorithm, settings)
    schema = Schema(Box(-1, 1, (observed,)), Box(-1, 1, (actions,)))
    return Updater(Model(algorithm, schema, resolved.learner, {}, seed=0), resolved, engine, seed=0)


def seconds_an_update(updater):
    examples = example_inputs(updater.model)
    started = time.process_time()
    for update in range(0, UPDATES, 2):
        updater.engine.run(examples, [None, None], seed=update)
    return (time.process_time() - started) / UPDATES


def main():
    torch.set_num_threads(1)
    rows, targets = [], {}
    for name, (*case, least) in CASES.items():
        updaters = [make_updater(engine, *case) for engine in ("eager", "tape")]
        eager, tape = np.array([[seconds_an_update(updater) for updater in updaters] for _ in range(TURNS)]).T
        speedup = median(eager / tape)
        rows.append([name, f"{median(eager) * 1e3:.2f}", f"{median(tape) * 1e3:.2f}", f"{speedup:.1f}x"])
        targets[f"{name}: at least {least}x faster than eager"] = speedup >= least
    print_table(["Update", "Eager, ms", "Tape, ms", "Speed-up"], rows)
    conclude(targets)


if __name__ == "__main__":
    main()
