"""What a release offered keeps working: its files open, and its names, arguments and flags remain.

The files in v1/ are never rewritten. interface.txt only gains lines: this file, run as a script, adds the new ones.
"""

import inspect
import json
import re
import shutil
from hashlib import sha256
from importlib import import_module
from pathlib import Path

import pytest

import offrl
from offrl.cli import cli
from offrl.learners.registry import ALGORITHMS

HERE = Path(__file__).parent
IMPORTED_BY_RELEASED_LEARNERS = {
    "offrl.errors": "OffrlError",
    "offrl.learners.building": "Builder",
    "offrl.learners.dqn": "DQN",
    "offrl.learners.learner": "Choice Learner LearnerSettings Progress Task Tensors",
    "offrl.nets.batch": "Batch",
    "offrl.nets.distributions": "Categorical Gaussian",
    "offrl.nets.exploration": "boltzmann epsilon_greedy",
    "offrl.nets.losses": "LOSSES row_loss",
    "offrl.nets.networks": "Dueling Target legal pick",
    "offrl.nets.parameter_noise": "ParameterNoise",
    "offrl.nets.preprocess": "Normalizer",
    "offrl.nets.returns": "decayed_sums",
    "offrl.settings": "setting",
}


@pytest.mark.parametrize("name", ["log.h5", "log.zarr"])
def test_a_store_of_format_1_opens_whole_and_takes_more_rows(name, tmp_path):
    data = offrl.open_dataset(HERE / "v1" / name)
    rows = data.transitions()
    assert rows["obs"]["numbers"].ravel().tolist() == [0.5, 1.5, 2.5]
    assert rows["next_obs"]["numbers"].ravel().tolist() == [1.5, 9, 3.5]
    assert [rows[key].tolist() for key in ("action", "reward", "terminated", "truncated", "propensity")] == [
        [0, 1, 1],
        [0, 1, 2],
        [False, True, False],
        [False, False, True],
        [0.25, 0.75, 0.5],
    ]
    assert (offrl.info(data)["columns"]["choices"], offrl.check(data)["episodes"]) == ((("go",), ("stop",)), 2)
    assert len(offrl.merge([data, offrl.filter(data, tmp_path / "best.h5", top=0.5)], tmp_path / name)) == 4


def test_a_run_of_format_1_acts_as_it_did(tmp_path):
    run = offrl.open_run(shutil.copytree(HERE / "v1" / "run", tmp_path / "run"))
    rows = [{"x": 0.5, "city": "Oslo"}, {"x": 2.5, "city": "Rome"}]
    assert offrl.load_policy(run).act(rows).tolist() == ["go", "stop"]
    assert (run.summary()["updates"], run.metrics["updates"].tolist()) == (100, [100])


def test_a_stopped_run_of_format_1_resumes(tmp_path):
    folder = shutil.copytree(HERE / "v1", tmp_path / "v1")
    before = offrl.open_run(folder / "stopped").metrics
    run = offrl.resume(folder / "stopped", progress=False)
    assert (before["clock"].tolist(), run.metrics["clock"].tolist()) == ([10, 20, 30], [10, 20, 30, 40, 50])
    assert run.metrics["loss"][:3].equals(before["loss"]) and run.summary()["finished"]


def test_a_store_published_in_format_1_opens(bucket):
    store, edition = HERE / "v1" / "log.zarr", f"v1-{'0' * 32}"
    contents = {str(path.relative_to(store)): path.read_bytes() for path in store.rglob("*") if path.is_file()}
    listed = {name: {"size": len(part), "sha256": sha256(part).hexdigest()} for name, part in contents.items()}
    bucket.copy_in(store, f"log.zarr/{edition}")
    bucket.put("log.zarr/offrl.json", json.dumps({"format_version": 1, "edition": edition, "files": listed}))
    assert offrl.open_dataset(f"{bucket.url}/log.zarr").transitions()["reward"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("module", "names"), IMPORTED_BY_RELEASED_LEARNERS.items())
def test_a_users_copy_of_a_released_learner_finds_its_imports(module, names):
    assert set(names.split()) <= vars(import_module(module)).keys()


def parameters(name, function):
    """Those that can be passed by position must keep it."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if not parameter.name.startswith("_"):
            where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({parameter.name}{where})"


def interface():
    for name in dir(offrl):
        yield name
        if inspect.isfunction(thing := getattr(offrl, name)):
            yield from parameters(name, thing)
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            if member == "__init__" and name not in ("Policy", "Run"):  # those two are not made by users
                yield from parameters(name, value)
            elif not member.startswith("_"):
                yield f"{name}.{member}"
                yield from parameters(f"{name}.{member}", value) if inspect.isfunction(value) else ()
    for name, command in cli.commands.items():
        yield from (f"offrl {name} {flag}" for option in command.params for flag in option.opts + option.secondary_opts)
    for source in Path(offrl.__file__).parent.rglob("*.py"):
        yield from (f"variable {name}" for name in re.findall(r'environ\.get\("(OFFRL_\w+)"', source.read_text()))
    for algo in ALGORITHMS:
        yield from (f"setting {algo} {name}" for name in offrl.list_settings(algo))


def test_no_public_name_is_gone_and_none_is_added_by_accident():
    promised, offered = set((HERE / "interface.txt").read_text().splitlines()), set(interface())
    assert sorted(promised - offered) == [], "released programs may use these"
    assert sorted(offered - promised) == [], "if these are meant to stay for good, run this file to add them"


if __name__ == "__main__":
    path = HERE / "interface.txt"
    path.write_text("".join(f"{line}\n" for line in sorted({*path.read_text().splitlines(), *interface()})))
