"""Spaces past the limits, and headers that lie under a valid checksum."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, Tuple

import offrl
from offrl import OffrlError
from offrl.data.schema import limits
from offrl.data.schema.schema import Schema
from offrl.data.store.writer import Writer
from tests.counting import assert_same, counting_rows

ROWS = counting_rows([5, 7])
BOX = {"type": "Box", "shape": [1], "dtype": "float32", "low": ["-inf"], "high": ["inf"]}
TOO_DEEP_FOR_JSON = "[" * 100_000 + "]" * 100_000


def obs(space):
    return {"observation_space": space}


def together(spaces):
    return {"type": "Tuple", "spaces": spaces}


def log(features, choices=None):
    fields = [{"name": "x", "width": None, "labels": None} | field for field in features]
    return {"encoding": {"features": fields, "actions": [], "choices": choices, "masks": []}}


LIES = [
    (obs(BOX | {"shape": [10**6, 10**6]}), "obs has 1,000,000,000,000 values"),
    (obs(BOX | {"shape": [-(10**6), -(10**6)]}), "not a list of sizes"),
    (obs(BOX | {"shape": [1] * 100}), "100 axes"),
    (obs(together([BOX | {"shape": [1 << 25]}] * 1000)), "obs has 33,554,432,000 values"),
    (obs(together([BOX] * 1025)), "1,025 arrays"),
    (obs({"type": "MultiBinary", "n": 10**12}), "1,000,000,000,000 values"),
    (obs(reduce(lambda inner, _: together([inner]), range(17), BOX)), "nested more than 16 levels"),
    (obs(BOX | {"dtype": "object"}), "type object"),
    (obs(BOX | {"dtype": "(10000,10000)f8"}), "takes only numbers"),
    (obs({"type": "Discrete", "n": 10**30, "start": 0, "dtype": "int64"}), "malformed"),
    (obs([]), "malformed"),
    (obs(BOX | {"shape": [2]}), 'disagree about "obs"'),
    (
        {"has_mask": True, "action_space": {"type": "Discrete", "n": 10**12, "start": 0, "dtype": "int64"}},
        "mask has 1,",
    ),
    ({"has_mask": True, "action_space": BOX}, "needs a Discrete action space"),
    ({"has_propensity": True}, 'disagree about "propensity"'),
    ({"rows": 10**18}, "1,000,000,000,000,000,000 rows"),
    ({"rows": 10**12, "episodes": 10**12}, 'chunk 1 of "obs" is missing'),
    ({"episodes": 10**12}, "counts 1000000000000 episodes in 12 rows"),
    ({"rows": -12}, "in -12 rows"),
    ({"rows": 12.0}, "in 12.0 rows"),
    *[({"column": {"chunk_rows": rows}}, f"chunks of {rows} rows") for rows in (1 << 40, 0, 1000)],
    ({"column": {"chunk_rows": 512}}, "not laid out as its header says"),
    ({"column": {"shape": [10**6, 10**6]}}, 'disagree about "obs"'),
    ({"column": {"dtype": "object"}}, 'disagree about "obs"'),
    ({"env": {"id": 5}}, "environment is malformed"),
    ({"provenance": [5]}, "malformed"),
    ({"provenance": "NESTING"}, "nested too deeply"),
    (log([{"width": 10**12}]), '"x" has 1,000,000,000,000 values'),
    (log([{"labels": ["a"] * 30_001}]), '"x" has 30,001 labels'),
    (log([], [["a"]] * 4097), "action has 4,097 labels"),
]

OPEN_UNDER_A_CAP = """
import json, resource, sys, time
import offrl

offrl.open_dataset(sys.argv[1]).transitions()
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (100 << 20),) * 2)
for path in sys.argv[2:]:
    start, message = time.process_time(), "accepted"
    try:
        offrl.open_dataset(path)
    except offrl.OffrlError as error:
        message = str(error)
    print(json.dumps([message, time.process_time() - start]))
"""


def forged(source, path, changes):
    def text(header):
        header = {key: value for key, value in (header | changes).items() if key not in ("checksum", "column")}
        header["columns"]["obs"] |= changes.get("column", {})
        header["checksum"] = hashlib.sha256(json.dumps(header, sort_keys=True).encode()).hexdigest()[:32]
        return json.dumps(header).replace('"NESTING"', TOO_DEEP_FOR_JSON)

    if source.is_dir():
        root = shutil.copytree(source, path) / "zarr.json"
        root.write_text('{"attributes": {"offrl": ' + text(json.loads(root.read_text())["attributes"]["offrl"]) + "}}")
    else:
        with h5py.File(shutil.copy(source, path), "r+") as file:
            file.attrs["offrl"] = text(json.loads(file.attrs["offrl"]))
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_lying_header_is_refused_quickly_and_under_a_memory_cap(tmp_path):
    cases = {}
    for suffix in ("h5", "zarr"):
        source = offrl.from_arrays(tmp_path / f"sound.{suffix}", **ROWS).path
        assert_same(offrl.open_dataset(forged(source, tmp_path / f"same.{suffix}", {})).transitions(), ROWS)
        for number, (changes, message) in enumerate(LIES):
            cases[forged(source, tmp_path / f"{number}.{suffix}", changes)] = message
    os.truncate(tmp_path / "same.zarr" / "zarr.json", 1 << 32)  # sparse
    cases[tmp_path / "same.zarr"] = "4,294,967,296 bytes of metadata"
    command = [sys.executable, "-c", OPEN_UNDER_A_CAP, tmp_path / "sound.h5", *cases]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60).stdout.splitlines()
    for (path, expected), (message, seconds) in zip(cases.items(), map(json.loads, lines), strict=True):
        assert expected in message and str(path) in message and seconds < 1


def nested(depth):
    return reduce(lambda inner, _: Tuple([inner]), range(depth), Discrete(2))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (Schema(nested(17), Discrete(2)), "obs is nested more than 16 levels"),
        (Schema(Discrete(2), Tuple([Discrete(2)] * 1025)), "action has 1,025 arrays"),
        (Schema(Tuple([MultiBinary(1 << 24)] * 3), Discrete(2)), "obs has 50,331,648 values"),
        (Schema(Box(0, 1, (1,) * 32), Discrete(2)), "obs has 32 axes"),
        (Schema(Discrete(2), Discrete(1 << 26), has_mask=True), "action_mask has 67,108,864 values"),
    ],
)
def test_a_store_past_the_limits_is_never_written(store_path, schema, message):
    with pytest.raises(OffrlError, match=message):
        Writer(store_path, schema, source={}, expected_rows=1)
    assert not list(store_path.parent.iterdir())


def test_the_deepest_nesting_and_the_most_axes_come_back(store_path):
    values = reduce(lambda inner, _: (inner,), range(16), np.zeros((12,) + (1,) * 31, np.float32))
    data = offrl.from_arrays(store_path, **ROWS | {"obs": values, "next_obs": values})
    assert_same(data.transitions()["obs"], values)


def test_an_append_that_would_make_the_header_too_large_to_open_is_refused(store_path, monkeypatch):
    offrl.from_arrays(store_path, **ROWS)
    monkeypatch.setattr(limits, "MOST_LINE_BYTES", 10_000)
    schema = Schema(Box(-np.inf, np.inf, (1,)), Discrete(3))
    with Writer(store_path, schema, source={"note": "x" * 10_000}, expected_rows=0, append=True) as writer:
        writer.append(ROWS, {"obs": ROWS["next_obs"][[4, -1]]})
        with pytest.raises(OffrlError, match="new header has .* bytes of metadata"):
            writer.commit()
    assert_same(offrl.open_dataset(store_path).transitions(), ROWS)


def test_the_format_reference_states_every_limit():
    page = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
    stated = {name: int(value.replace(",", "")) for name, value in re.findall(r"\| `([A-Z_]+)` \| ([\d,]+)", page)}
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper()}
