import json
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import offrl
from offrl.cli import main
from offrl.models.acting.policy import model_of
from offrl.shipping import agreement, formats
from offrl.shipping.graph import Graph


def test_onnx_is_served_from_its_own_metadata_and_nothing_else_is_printed(log_run, log, tmp_path, capfd, recwarn):
    main(["export", str(log_run.path), str(tmp_path / "p.onnx"), "--json"])
    printed = capfd.readouterr()
    assert json.loads(printed.out)["files"][0]["largest_error"] < 1e-5
    assert not printed.err and not recwarn.list
    assert [path.name for path in tmp_path.iterdir()] == ["p.onnx"]

    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    encoding = json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["encoding"]
    assert [part.shape[0] for part in session.get_inputs() + session.get_outputs()] == ["batch"] * 6
    ward, *numbers = encoding["features"]
    inputs = {
        "obs.labels": np.array([[ward["labels"].index(name)] for name in log["ward"]]),
        "obs.numbers": log[[field["name"] for field in numbers]].to_numpy(np.float32),
        "action_mask": log[[field["name"] for field in encoding["masks"]]].to_numpy(bool),
    }
    action, q_values, probabilities = session.run(None, inputs)
    policy = offrl.load_policy(log_run)
    assert [encoding["choices"][place][0] for place in action] == list(policy.act(log))
    np.testing.assert_allclose(q_values, policy.q_values(log), atol=1e-5)
    assert (probabilities[::2] == [1, 0]).all()


def test_a_program_has_bounds_and_only_the_policys_weights_and_no_pickle(box_run, box_data, tmp_path):
    offrl.export(box_run, tmp_path / "p.pt2")
    program, obs = torch.export.load(tmp_path / "p.pt2"), box_data.transitions(0, 5)["obs"]
    for rows in (obs, obs[:1], obs * 1000):
        (action,) = program.module()(torch.tensor(rows))
        np.testing.assert_allclose(action, offrl.load_policy(box_run).act(rows), atol=1e-3)
    actor, normalizer, bounds = (3 * 8 + 8) + (8 * 2 + 2), 2 * 3, 4 * 2
    assert sum(part.numel() for part in program.state_dict.values()) == actor + normalizer + bounds
    with zipfile.ZipFile(tmp_path / "p.pt2") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    assert not any(content.startswith((b"PK", b"\x80\x02")) or b"graph.py" in content for content in contents)


def test_a_folder_gets_both_with_stacked_images_and_actions_that_start_above_zero(train, tmp_path):
    rng = np.random.default_rng(0)
    obs = {"image": rng.integers(0, 256, (20, 8, 8, 3), np.uint8), "room": rng.integers(2, 5, 20)}
    data = offrl.from_arrays(
        tmp_path / "d.h5",
        obs=obs,
        action=rng.integers(5, 8, 20),
        reward=np.ones(20),
        terminated=np.arange(20) % 5 == 4,
        truncated=np.zeros(20, bool),
        observation_space=Dict(image=Box(0, 255, (8, 8, 3), np.uint8), room=Discrete(3, start=2)),
        action_space=Discrete(3, start=5),
    )
    run = train("dqn", data, tmp_path / "run", frame_stack=2, dueling=True)
    offrl.export(run, tmp_path / "both")
    assert sorted(path.name for path in (tmp_path / "both").iterdir()) == ["policy.onnx", "policy.pt2"]
    stacks = {name: part.reshape(10, 2, *part.shape[1:]) for name, part in obs.items()}
    session = onnxruntime.InferenceSession(tmp_path / "both/policy.onnx")
    action, _ = session.run(None, {f"obs.{name}": part for name, part in stacks.items()})
    assert action.tolist() == offrl.load_policy(run).act(stacks).tolist() and action.min() >= 5


def test_a_file_that_disagrees_is_not_published(box_run, tmp_path, monkeypatch):
    def shifted(program, description):
        content, run = formats.to_pt2(program, description)
        return content, lambda inputs: [run(inputs)[0] + 0.1]

    monkeypatch.setitem(formats.WRITERS, ".pt2", shifted)
    (tmp_path / "p.pt2").write_text("old")
    with pytest.raises(offrl.OffrlError, match='disagrees with the policy: in a batch of 1, "action" is off by'):
        offrl.export(box_run, tmp_path / "p.pt2", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_only_a_near_tie_may_fall_the_other_way(log_run):
    model = model_of(offrl.load_policy(log_run))
    graph, last = Graph(model), model.learner.averaged_actor.acting[1][-1].requires_grad_(False)

    def second_if_legal(inputs):
        _, *rest = graph.answer(dict(zip(graph.inputs, inputs, strict=True))).values()
        return [inputs[-1][:, 1].astype(np.int64), *rest]

    last.weight.zero_()
    last.bias.copy_(torch.tensor([1e-6, 0]))
    assert agreement.check(second_if_legal, model, "p")["near_ties"] > 0
    last.bias.copy_(torch.tensor([1e-2, 0]))
    with pytest.raises(offrl.OffrlError, match='"action" is another in'):
        agreement.check(second_if_legal, model, "p")


def test_a_module_that_cannot_be_traced_is_explained(box_data, train, tmp_path, capfd):
    class Branching(nn.Linear):
        def forward(self, obs):
            return super().forward(obs if obs.sum() > 0 else -obs)

    run = train("bc", box_data, tmp_path / "run", actor=Branching(3, 2))
    with pytest.raises(offrl.OffrlError, match="Cannot export .* no branching"):
        offrl.export(run.path, tmp_path / "p.pt2", actor=Branching(3, 2))
    assert not (tmp_path / "p.pt2").exists() and not capfd.readouterr().err


def test_other_files_are_left_alone(box_run, tmp_path):
    (tmp_path / "policy.pt2").touch()
    for out in (tmp_path / "policy.pt2", tmp_path):
        with pytest.raises(offrl.OffrlError, match="pass --overwrite"):
            offrl.export(box_run, out)
    with pytest.raises(offrl.OffrlError, match="will not replace"):
        offrl.export(box_run, box_run, overwrite=True)


def test_a_missing_extra_names_the_remedy(box_run, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    with pytest.raises(offrl.OffrlError, match="pip install onnx"):
        offrl.export(box_run, tmp_path / "p.onnx")
