"""A run's hours and cost, against lengths that are worked out by hand."""

import json

import numpy as np
import pytest
from support import TOY

from jaxmem import plan
from jaxmem.config import load_config
from jaxmem.data import encode_png, open_for_training
from jaxmem.errors import UserError
from jaxmem.planner import Row, whole_run
from jaxmem.planner.whole_run import WholeRun

EPOCHS = {"total_epochs": 3, "input.data.name": ""}


def priced(keys, examples=None, batch=16):
    """Returns the row of a step of one hour, on two devices at 2.5 each."""
    row = Row("h100", 2, batch, parts={"weights": 1}, step_seconds=3600)
    row.step_seconds_range = [1800, 7200]
    WholeRun(examples).add_to(row, load_config(TOY, keys), 2.5)
    return row


@pytest.mark.usefixtures("default_generator")
def test_a_plan_has_hours_and_a_cost_with_their_ranges(tmp_path, capsys):
    path = tmp_path / "plan.json"
    flags = "--target=cpu:2", "--price=2.5", "--config.total_epochs=3", "--examples=160"
    assert plan.main([f"--config={TOY}", f"--json={path}", *flags]) == 0
    row = Row(**json.loads(path.read_text())["rows"][0])
    assert sum(row.time_parts.values()) == pytest.approx(row.step_seconds)
    assert row.examples_per_second == pytest.approx(16 / row.step_seconds)
    assert row.host_bytes == 2 * row.parts["input_batches"]  # Two devices, and two batches each.
    assert row.run_hours == pytest.approx(30 * row.step_seconds / 3600)
    assert row.run_hours_range[0] < row.run_hours < row.run_hours_range[1]
    assert row.run_cost_range == pytest.approx([5 * hours for hours in row.run_hours_range])
    assert "cost" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "examples", "steps"),
    [
        ({"total_steps": 7}, 10**6, 7),
        ({"total_examples": 160}, None, 10),
        ({"total_steps": 7, "reference_batch_size": 32}, None, 14),
        (EPOCHS, 160, 30),
        (EPOCHS | {"input.data.num_examples": 160}, None, 30),
        (EPOCHS | {"input.data.num_examples": 320, "input.data.holdout": 0.5}, None, 30),
        (EPOCHS | {"input.data.num_examples": "100::60", "input.data.path": "a::b"}, None, 30),
    ],
)
def test_every_length_gives_hours(keys, examples, steps):
    row = priced(keys, examples)
    assert (row.run_steps, row.run_hours, row.run_cost) == (steps, steps, 5 * steps)
    assert row.run_hours_range == [steps / 2, 2 * steps]
    assert row.run_cost_range == [2.5 * steps, 10 * steps]


def test_a_row_of_another_batch_has_its_own_steps():
    assert priced(EPOCHS, 160, batch=32).run_steps == 15


def test_data_that_is_here_is_counted_as_training_counts_it(tmp_path, monkeypatch):
    for number in range(40):
        (tmp_path / f"{number}.png").write_bytes(encode_png(np.full((2, 2, 3), number, np.uint8)))
    lines = [f"{number}.png,a caption\n" for number in range(40)]
    (tmp_path / "pairs.csv").write_text("".join(["image,caption\n", *lines]))
    data = {"path": str(tmp_path / "pairs.csv"), "holdout": 0.3}
    keys = EPOCHS | {"input.data.path": data["path"]}
    assert priced(keys).epoch_examples == 40
    keys["input.data.holdout"] = 0.3
    assert priced(keys).epoch_examples == len(open_for_training(data))
    monkeypatch.setattr(whole_run, "_FEW_EXAMPLES", 39)
    assert priced(keys).epoch_examples == 28


@pytest.mark.slow
def test_a_prepared_data_set_is_counted():
    expected = len(open_for_training({"name": "digit_strips"}))
    assert priced({"total_epochs": 1}).epoch_examples == expected


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ({}, "names no data"),
        ({"path": "gs://bucket/{0..9}.tar"}, "remote"),
        ({"name": "cifar10", "data_dir": "gs://bucket"}, "remote"),
        ({"name": "cifar10", "data_dir": "absent"}, "prepared"),
    ],
)
def test_data_that_is_not_here_is_not_opened(data, reason, monkeypatch):
    monkeypatch.setattr(whole_run, "open_for_training", lambda _: pytest.fail("It was opened."))
    row = priced(EPOCHS | {f"input.data.{key}": value for key, value in data.items()})
    assert (row.run_hours, row.run_cost_range) == (None, None)
    assert "--examples N" in row.notes[0]
    assert reason in row.notes[0]


def test_a_missing_file_leaves_the_rest_of_the_plan():
    [note] = priced(EPOCHS | {"input.data.path": "absent.csv"}).notes
    assert "absent.csv" in note


@pytest.mark.parametrize("price", ["$2", "-1", "nan", "inf", "2,5", ""])
def test_a_malformed_price_is_refused(price):
    with pytest.raises(UserError, match=r"--price.*such as 2.50"):
        plan.main([f"--config={TOY}", f"--price={price}"])


@pytest.mark.parametrize("examples", ["0", "-5", "nan", "1e400", "1,000", "3M"])
def test_a_malformed_number_of_examples_is_refused(examples):
    with pytest.raises(UserError, match=r"--examples.*such as 50000"):
        plan.main([f"--config={TOY}", f"--examples={examples}"])


@pytest.mark.parametrize("keys", [{"total_steps": 0}, {"total_percent": 0.5}])
def test_a_run_without_a_length_has_no_hours(keys):
    row = priced(keys)
    assert row.run_hours is None
    assert "set total_steps" in row.notes[0]
