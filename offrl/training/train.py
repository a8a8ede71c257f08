"""Starting a run."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from offrl.data.dataset import Dataset, store_of
from offrl.data.store.reader import Store
from offrl.envs.choice import EnvChoice, EnvLike, Names
from offrl.errors import OffrlError, unknown, whole_number
from offrl.files import PathLike, check_writable
from offrl.learners.registry import AlgoLike, Algorithm, find_algorithm
from offrl.models.settings import Settings, defaults_for_parts, find_preset, form_taking, parse, resolve, split_parts
from offrl.runs.run import Run
from offrl.settings import read_config
from offrl.training.build import Resources
from offrl.training.distributed.launcher import launcher_for
from offrl.training.request import Request, open_data, open_envs, schema_for
from offrl.training.trackers import Tracker

MODES = ("online", "offline", "offline-online")
DEFAULT_UPDATES = 20_000


def train(
    algo: AlgoLike,
    *,
    out: PathLike,
    data: Dataset | PathLike | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    mode: str | None = None,
    offline_fraction: float | None = None,
    save_data: PathLike | None = None,
    config: PathLike | None = None,
    preset: bool = True,
    seed: int = 0,
    device: str | torch.device = "cpu",
    engine: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    callback: Tracker | None = None,
    **settings: Any,
) -> Run:
    """Train offline on `data`, online in `env` for `steps`, or one and then the other, into the folder `out`.

    `algo` is a name, or your own `Learner`: the class, `"module:Class"` or `"file.py:Class"`. The offline budget is
    `updates` or `epochs`, and `updates=0` gives the untrained policy. Without `steps`, an environment serves only for
    evaluation; it defaults to the one that `data` came from. `save_data` names a store for all that is experienced
    online. `callback` gets each row of metrics as a dict.

    `wrappers` and `obs_keys` are as for `collect`. The keys that `data` records apply by themselves, and its wrappers
    must be named again.

    Other keyword arguments are settings, which override the TOML file `config` and then any preset for the
    environment, or your own parts: `network`, `actor`, `critic`, `encoder`, `init`, `optimizer`, `loss`.

    Under torchrun, ranks that pass the same `out` share each batch of an offline run, and each gets the run back.
    """
    check_writable(out, save_data)
    choice = EnvChoice.of(env, env_args, wrappers, obs_keys)
    with launcher_for(Path(out), progress, callback) as launcher, ExitStack() as stack:
        named = find_algorithm(algo)
        arguments = read_config(config) | settings
        algorithm = form_taking(named, arguments)
        given, _ = split_parts(algorithm, arguments)
        if env is not None and all(value is None for value in (data, steps, updates, epochs, mode)):
            raise OffrlError("--steps is missing. Say for how many steps to train in the environment, or pass --data.")
        mode = _mode(algorithm, mode, data is not None, updates, epochs, steps)
        checked = resolve(algorithm, given)  # so that a mistake is refused before any data is read

        store = None if data is None else store_of(open_data(data, choice))
        steps = 0 if steps is None else whole_number("steps", steps)
        recorded_env = store.header.env if store else None
        envs = open_envs(choice, recorded_env, store.origin.path if store else None, steps, checked)
        if envs:
            stack.enter_context(envs)
        schema = schema_for(store, envs)

        algorithm = named.for_actions(schema.action_space)
        given, parts = split_parts(algorithm, arguments)
        if updates is None and epochs is None and steps and not algorithm.pretrains:
            updates = 0
        defaults = _mode_defaults(algorithm, mode, epochs) | defaults_for_parts(algorithm, parts, store is not None)
        tuned = find_preset(algorithm, envs.name) if preset and envs and mode == "online" else {}
        resolved = resolve(algorithm, defaults, tuned, given)

        request = Request(
            out=Path(out),
            overwrite=overwrite,
            mode=mode,
            updates=_offline_updates(store, updates, epochs, resolved),
            steps=steps,
            seed=seed,
            settings=resolved,
            preset=_not_overridden(tuned, algorithm, given) if tuned else None,
            schema=schema,
            inferred=list(store.header.inferred) if store and not envs else [],
            env=envs.record if envs else recorded_env,
            offline_fraction=offline_fraction,
            save_data=save_data,
            device=device,
            engine=engine,
            threads=threads,
        )
        launcher.start(request, Resources(algorithm=algorithm, parts=parts, data=store, envs=envs))
    return Run(out, parts | {"algo": algorithm.learner})


def _mode_defaults(algorithm: Algorithm, mode: str, epochs: float | None) -> dict[str, Any]:
    defaults = dict(algorithm.learner.WARM_START) if mode == "offline-online" else {}
    if epochs or mode == "offline":
        defaults["sampler"] = "shuffle"
    return defaults


def _offline_updates(data: Store | None, updates: int | None, epochs: float | None, settings: Settings) -> int:
    if data is None:
        return 0
    if epochs is None:
        return whole_number("updates", DEFAULT_UPDATES if updates is None else updates, 0)
    batches = epochs * settings.loop.data_fraction * data.header.rows / settings.learner.batch_size
    return max(math.ceil(round(batches, 6)), 1)  # rounded first, because 1.1 * 100 > 110


def _not_overridden(preset: Mapping[str, Any], algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    overridden = given.keys() | algorithm.learner.implied(parse(algorithm, given)).keys()
    return {name: value for name, value in preset.items() if name not in overridden}


def _mode(
    algorithm: Algorithm, asked: str | None, has_data: bool, updates: object, epochs: float | None, steps: object
) -> str:
    """Return the mode that the arguments imply. It must be the one `asked` for, if any was."""
    if asked is not None and asked not in MODES:
        raise unknown("mode", asked, MODES)
    if algorithm.is_on_policy and (has_data or asked in MODES[1:]):
        raise OffrlError(
            f"{algorithm.name} learns only from its own actions, so it cannot train on a dataset. "
            f"Train bc on the data, then run `offrl finetune RUN --algo {algorithm.name}`."
        )
    if updates is not None and epochs is not None:
        raise OffrlError("--updates and --epochs both set the offline budget. Pass only one.")
    if epochs is not None and not 0 < epochs < math.inf:
        raise OffrlError(f"epochs must be above 0, not {epochs}.")
    if not has_data and (updates is not None or epochs is not None):
        raise OffrlError("--updates and --epochs count offline training. Pass --data, or use --steps to train online.")
    if not has_data and steps is None and asked is None:
        raise OffrlError("There is nothing to train on. Pass --data, or --env and --steps, or all three.")

    if not has_data:
        mode = "online"
    elif steps is None:
        mode = "offline"
    else:
        mode = "offline-online"
    if asked is not None and (asked != mode or not (has_data or steps)):
        needs = {"online": "--steps and no --data", "offline": "--data and no --steps"}
        raise OffrlError(f"--mode {asked} takes {needs.get(asked, '--data and --steps')}.")
    if steps is not None:
        algorithm.check_goes_online()
    return mode
