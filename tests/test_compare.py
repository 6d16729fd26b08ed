"""`python -m jaxmem.compare`, on workdirs that are written here and on those of the releases."""

import json
import re
from html.parser import HTMLParser

import pytest
from gcs_server import Bucket
from processes import Process
from support import ROOT

from jaxmem import compare as command
from jaxmem.errors import UserError

MIB = 2**20
STEPS = range(1, 12)
SETUP = dict(step=0, device_kind="cpu", devices=4, batch_size=8, step_bytes=5 * MIB, levers={})
STEADY = [
    1,
    100,
    101,
    99,
    100,
    102,
    98,
    100,
    100,
    101,
    99,
]  # From 98.9 to 101.1, but for the tails.


def log(speeds=STEADY, losses=None, **metrics):
    """Returns the lines of a run. Each of the `metrics` is a dict of values by step."""
    lines = []
    for step, speed in enumerate(speeds, 1):
        loss = (losses or {}).get(step, 10 / step)
        more = {name: values[step] for name, values in metrics.items() if step in values}
        lines.append({"step": step, "training_loss": loss, "img/sec/core": speed, **more})
    return lines


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, lines=None, starts=(SETUP,), **config):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"trainer": "contrastive"} | config))
        (folder / "metrics.jsonl").write_text(jsonl(log() if lines is None else lines))
        if starts:
            (folder / "starts.jsonl").write_text(jsonl(starts))
        return folder

    return write


@pytest.fixture
def compare(capsys):
    """Returns what the command prints, with one space for each gap or line break."""

    def compare(*argv):
        assert command.main(list(map(str, argv))) == 0
        printed = capsys.readouterr().out
        assert max(map(len, printed.splitlines())) <= 120
        return " ".join(word for word in printed.split() if not re.fullmatch("--+", word))

    return compare


def test_two_collectives_get_a_verdict(write, compare):
    write("ring", loss=dict(collective="ppermute"))
    psum = log([0.8 * x for x in STEADY], {5: 2.00002})
    write("sum", psum, [SETUP | dict(step_bytes=4 * MIB)], loss=dict(collective="psum"))
    printed = compare("ring", "sum")
    assert printed.startswith("Keys that differ ring sum loss.collective ppermute psum Last and")
    assert "hardware 4 x cpu 4 x cpu step memory per device (compiled) 5.0 MiB 4.0 MiB" in printed
    assert "ring and sum agree. Their training losses are within 1.0e-05 at every step" in printed
    assert "sum takes less, 4.0 MiB on each device against 5.0 MiB (compiled)" in printed
    assert "ring is faster than sum, at 400 against 320 examples/s (measured)" in printed


@pytest.mark.parametrize(
    ("speeds", "devices", "verdict"),
    [
        ([x + 2 for x in STEADY], 4, "b and a cannot be told apart"),
        ([x + 3 for x in STEADY], 4, "b is faster than a"),
        ([1, *[90, 150] * 5], 4, "b and a cannot be told apart"),
        ([0.6 * x for x in STEADY], 8, "b is faster than a, at 480 against 400"),
        ([1, 900, 900, 900, 900], 4, "not compared. Too few steps are logged for b"),
    ],
)
def test_a_faster_run_is_named_only_beyond_the_spread(write, compare, speeds, devices, verdict):
    write("a")
    write("b", log(speeds), [SETUP | dict(devices=devices)])
    assert f"Speed: {verdict}" in compare("a", "b")


def test_a_run_that_waits_for_data_tells_nothing_of_its_step(write, compare):
    write("a")
    write("b", log(**{"input/share_waited": dict.fromkeys(STEPS, 0.3)}))
    assert "slowed b, so this does not show whose step is faster" in compare("a", "b")


@pytest.mark.parametrize(
    ("losses", "config", "verdict"),
    [
        ({}, {}, "agree. Their training losses are equal"),
        ({10: 1.01}, dict(memory=dict(remat="full")), "agree up to step 9"),
        ({10: 1.01}, dict(lr=0.5), "differ. Their training losses part at step 10"),
        ({10: 2.0}, {}, "differ. Their training losses part at step 10"),
        (
            {1: 10.1},
            {},
            "differ. Their training losses part at step 1, and are up to 1.0% apart. No",
        ),
        ({3: None}, {}, "are not compared. The loss of b is not finite at step 3"),
        ({}, dict(trainer="classify"), "have different trainers"),
    ],
)
def test_results_agree_only_if_the_losses_do(write, compare, losses, config, verdict):
    write("a")
    write("b", log(losses=losses), **config)
    assert f"Results: a and b {verdict}" in compare("a", "b")


@pytest.mark.parametrize(
    ("dtype", "norm", "verdict"),
    [("float32", 3, "agree up to step 1."), ("float32", 6, "differ."), ("bfloat16", 3, "agree.")],
)
def test_drift_needs_equal_first_gradients(write, compare, dtype, norm, verdict):
    write("a", log(l2_grads={1: 3}), dtype=dtype)
    write("b", log(losses={2: 5.01}, l2_grads={1: norm}), dtype=dtype, spmd="pmap")
    assert f"Results: a and b {verdict}" in compare("a", "b")


def test_best_goes_by_the_name_or_by_keep_best(write, compare):
    values = {2: 5.0, 4: 1.0, 6: 9.0, 7: 9.0, 8: 3.0}
    metrics = {"val/loss": values, "val/prec@1": values, "gap": values, "odd": values}
    write("a", log(losses={11: None}, **metrics), keep_best="min:gap")
    assert (
        "training_loss not finite best 1 (step 10) val/loss 3 (step 8) best 1 (step 4) "
        "val/prec@1 3 (step 8) best 9 (step 6) gap 3 (step 8) best 1 (step 4) odd 3 (step 8) Memory"
    ) in compare("a")


def test_a_measured_peak_decides_and_leaves_out_the_evaluators(write, compare):
    def peaks(training, evaluating):
        sizes = {step: MIB * (training if step <= 4 else evaluating) for step in STEPS}
        return log(**{"memory/device_peak_bytes": sizes, "eval/seconds": {4: 1.0}})

    write("a", peaks(20, 90), [SETUP | dict(step_bytes=9 * MIB)])
    write("b", peaks(30, 40))
    printed = compare("a", "b")
    assert "(measured) 20.0 MiB 30.0 MiB once evaluators have run 90.0 MiB 40.0 MiB" in printed
    assert "a takes less, 20.0 MiB on each device against 30.0 MiB (measured)" in printed


def test_a_resumed_run_counts_its_later_lines_and_its_latest_setup(write, compare):
    held = {4: 80 * MIB, 5: 90 * MIB, 6: 30 * MIB, 8: 20 * MIB}  # A compile leaves memory behind.
    lines = log([1, 7, 7, 7, 1, 50, 1, 50], **{"memory/host_bytes": held})
    undone = [{"step": 5, "training_loss": 0.001}, {"step": 99, "training_loss": 0.001}]
    starts = [SETUP, SETUP | dict(step=4, devices=2), SETUP | dict(step=6, devices=2)]
    folder = write("a", starts=starts)
    cut = '{"step": 100, "trai'
    (folder / "metrics.jsonl").write_text(
        jsonl(lines[:4] + undone) + cut + "\n" + jsonl(lines[4:]) + cut
    )
    printed = compare("a")
    assert "last step 8 training_loss 1.25 best 1.25 (step 8)" in printed
    assert "hardware 2 x cpu" in printed
    assert "host memory (measured) 30.0 MiB examples/s (measured) 100 " in printed
    assert "percentile 50.0 to 50.0" in printed


def test_a_run_without_metrics_and_runs_of_one_name(write, compare):
    write("old/run")
    (write("new/run") / "metrics.jsonl").unlink()
    printed = compare("old/run", "new/run/", "./old/run")
    assert "old/run new/run last step 11 none yet" in printed
    assert printed.endswith("new/run has logged no step yet.")


def test_many_runs_with_long_texts_fit_the_width(write, compare):
    names = [f"{index}-{'long' * 20}" for index in range(9)]
    for index, name in enumerate(names):
        write(name, seed=1000 + index, input=dict(pp=f"op({index})|" * 40), **{"key" * 50: index})
    printed = compare(*names)
    assert all(f" {1000 + index} " in printed for index in range(9))


def test_workdirs_of_the_releases_are_read_and_left_alone(compare):
    files = [*ROOT.glob("tests/released/**/*"), *ROOT.glob("tests/workdirs/**/*")]
    times = [file.stat().st_mtime_ns for file in files]
    printed = compare(*(file.parent for file in files if file.name == "config.json"))
    assert "no compiled figure was recorded for" in printed
    printed = compare(
        ROOT / "tests/released/contrastive", ROOT / "tests/workdirs/80c5604/contrastive"
    )
    assert "training_loss 7.6256 12.77 best 6.9076 (step 3) 11.675 (step 2)" in printed
    assert (
        "frozen_dtype" not in printed
    )  # The first release lacked it, and the second has its default.
    assert "loss.duplicates" not in printed
    assert [file.stat().st_mtime_ns for file in files] == times


def test_a_trainer_that_the_workdir_names_is_not_run(write, compare, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    write("a", trainer=str(tmp_path / "own.py"), ckpt_keep_last=2)
    assert "last step 11" in compare("a")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "a is not the workdir of a training run"),
        ("config.json", b'{"trainer": ', "a is not the workdir of a training run"),
        ("config.json", b'{"model_type": "clip"}', "config.json of something else"),
        ("config.json", b'{"trainer": "sft"}', "config.json of something else"),
        ("config.json", b'{"trainer": "classify", "evals": 3}', "config.json is damaged"),
        ("metrics.jsonl", b'{"step": 1}\n\xff\xfe\n', "Line 2 of .*metrics.jsonl is not"),
        ("metrics.jsonl", b'{"epoch": 1}\n', "Line 1 of .*metrics.jsonl is not"),
        ("starts.jsonl", b'{"step": 0}\n', "starts.jsonl is damaged"),
    ],
)
def test_a_damaged_workdir_is_named(write, file, content, message):
    path = write("a") / file
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        command.main(["a"])


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["a", "nowhere"], "nowhere does not exist"),
        (["a", "mine.html"], "goes after --report"),
        (["--report", "a", "a"], "--report needs the page's name"),
        (["--report", "a/metrics.jsonl", "a"], "--report needs the page's name"),
        (["a", "--report", "mine.html"], "mine.html is not a comparison of runs, so it is kept"),
        (["a", "--report", "nowhere/new.html"], "Cannot write nowhere/new.html"),
    ],
)
def test_a_slip_in_the_arguments_loses_nothing(write, tmp_path, argv, message):
    write("a")
    (tmp_path / "mine.html").write_text("<title>Mine</title>")
    with pytest.raises(UserError, match=message):
        command.main(argv)
    assert (tmp_path / "mine.html").read_text() == "<title>Mine</title>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_draws_curves_and_keeps_text_as_text(write, compare, tmp_path):
    name = "_<script>$x^$&"
    write(name, log(losses={3: None}, **{"<img>": {1: 1.0, 2: 1000.0}}), note="<iframe>")
    write("b", [])
    (tmp_path / "page.html").write_text(f"<title>{command.REPORT_TITLE}</title> An earlier one")
    compare(name, "--report", "page.html", "b")
    html = (tmp_path / "page.html").read_text()
    page = Page(html)
    assert page.tags.count("svg") == 2
    assert not {"script", "img", "iframe", "link"} & set(page.tags)
    assert page.texts.count(name) == 5  # Three tables and two legends.
    assert page.texts.count("<img>") == 2  # A row and a panel.
    assert "<iframe>" in page.texts
    assert "mathdefault" not in html
    assert f"<title>{command.REPORT_TITLE}</title>" in html[:1024]


@pytest.mark.slow
def test_a_run_in_a_bucket_is_read_without_a_backend(write, tmp_path):
    folder = write("local")
    with Bucket() as bucket:
        for file in folder.iterdir():
            bucket.put(f"remote/{file.name}", file.read_bytes())
        env = bucket.environment(tmp_path) | {"JAX_PLATFORMS": "one_that_cannot_start"}
        with Process(folder, "gs://bucket/remote", command="compare", env=env) as process:
            assert "local and remote agree" in process.ends_with(0)
        bucket.shutdown()
