import pytest

import offrl
from offrl.workflows import demo


def test_demo_learns_writes_its_outputs_and_will_not_replace_them(tmp_path, monkeypatch):
    for name, value in {"ROWS": 5000, "UPDATES": 1000, "STEPS": 200}.items():
        monkeypatch.setattr(demo, name, value)
    result = offrl.demo(tmp_path, progress=False)

    assert result["data_return"] == pytest.approx(22, abs=4)
    # With the seeds 0 to 11, both policies return 143 or more. With one offline update in place of 1000, 55 or less.
    assert result["offline_return"] > 100
    assert result["finetuned_return"] > 100
    assert result["finetuned_return"] == offrl.evaluate(tmp_path / "finetuned")["return_mean"]
    assert offrl.open_run(tmp_path / "offline").summary()["updates"] == 1000
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(offrl.OffrlError, match="data.zarr exists"):
        offrl.demo(tmp_path)
