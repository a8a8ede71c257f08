import pytest

import offrl
from offrl.learners.registry import find_algorithm
from offrl.models.settings import resolve
from offrl.settings import read_config
from tests.toys import one_step_data


def resolved(**given):
    return resolve(find_algorithm("dqn"), given).flat()


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("hidden", "64,32", (64, 32)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", 64, (64,)),
        ("buffer_size", "1e5", 100_000),
        ("lr", "3e-4", 3e-4),
        ("dueling", "False", False),
        ("eval_every", "auto", None),
    ],
)
def test_text_becomes_the_declared_type(name, given, value):
    assert repr(resolved(**{name: given})[name]) == repr(value)


@pytest.mark.parametrize(
    ("name", "given"),
    [("gamma", 1.5), ("lr", "nan"), ("lr", True), ("lr", None), ("batch_size", 2.5), ("hidden", "8,0"), ("dueling", 2)],
)
def test_a_bad_value_is_refused_by_name(name, given):
    with pytest.raises(offrl.OffrlError, match=f"^{name} must be"):
        resolved(**{name: given})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config.toml").write_text('obs = "Größe"\n', encoding)
    assert read_config(tmp_path / "config.toml") == {"obs": "Größe"}


def test_a_comment_in_another_encoding_does_no_harm(tmp_path):
    (tmp_path / "config.toml").write_bytes("# 学習、率\n".encode("shift_jis") + 'obs = "Größe"\n'.encode())
    assert read_config(tmp_path / "config.toml") == {"obs": "Größe"}


def test_tau_alone_means_polyak_at_every_update_and_an_interval_alone_means_copies():
    assert resolved(tau=0.01)["target_interval"] == 1
    assert resolved(target_interval=50)["tau"] == 1
    assert resolved(tau=0.01, target_interval=50).items() >= {"tau": 0.01, "target_interval": 50}.items()


def test_every_setting_has_a_meaning_and_a_default_that_can_be_passed_back(train, tmp_path):
    listed = offrl.list_settings("cql")
    defaults = {name: entry["default"] for name, entry in listed.items()}
    assert all(entry["meaning"] for entry in listed.values())
    assert resolve(find_algorithm("cql"), defaults).flat().items() < defaults.items()
    data = one_step_data(tmp_path / "d.h5")
    assert train(algo="cql", data=data, updates=1, **defaults).summary()["finished"]
    with pytest.raises(offrl.OffrlError, match="only for continuous actions"):
        train("other", algo="cql", data=data, updates=1, chunk=5)
