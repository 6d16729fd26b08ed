"""What each start of a run records of itself."""

import json
import shutil

import jax
import pytest
from support import TOY

from jaxmem import compare
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.loop import training
from jaxmem.runtime import units
from jaxmem.workdir import claim


@pytest.mark.full
def test_each_start_that_trains_records_its_setup(tmp_path, capsys):
    def train(devices, overrides):
        config = load_config(
            TOY, {"total_steps": 4, "ckpt_steps": 2, "input.workers": 0} | overrides
        )
        return training.train(config, jax.devices()[:devices], str(tmp_path))

    train(1, {})
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    summary = train(2, {"memory.microbatch": 4})
    train(1, {})  # Nothing is left to train.

    starts = map(json.loads, (tmp_path / "starts.jsonl").read_text().splitlines())
    found = [(x["step"], x["devices"], x["levers"]["memory.microbatch"]) for x in starts]
    assert found == [(0, 1, 0), (2, 2, 4)]
    compare.main([str(tmp_path)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "hardware 2 x cpu" in printed
    assert f"(compiled) {units.memory(summary.peak_bytes)}" in printed


def test_a_users_file_of_that_name_is_not_replaced(tmp_path):
    (tmp_path / "starts.jsonl").write_text("mine")
    with pytest.raises(UserError, match=r"starts\.jsonl is not from"), claim.prepare(str(tmp_path)):
        pass
