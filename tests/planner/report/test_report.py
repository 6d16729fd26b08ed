import dataclasses
import itertools
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from jaxmem.planner import Row
from jaxmem.planner.report import figures, plots, table, verdict
from jaxmem.planner.report import page as report
from jaxmem.planner.row import PARTS
from jaxmem.planner.timing.schedule import TIME_PARTS

GIB = 2**30


class Page(HTMLParser):
    """The tags, attributes and texts of a report, as a browser would read them."""

    def __init__(self, rows, title="config.py"):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(report.render(rows, title))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def figure(monkeypatch):
    """Makes a plotting function return its Matplotlib figure."""
    monkeypatch.setattr(figures, "svg", lambda figure: figure)
    return lambda plot, rows: plot(rows)


def step(devices=8, gib=20, target="h100", examples=256, settings=None, **fields):
    parts = dict.fromkeys(PARTS, GIB) | {"activations_and_temporaries": (gib - 5) * GIB}
    row = Row(target, devices, devices * examples, settings or {}, gib * GIB, parts, **fields)
    row.judge(60 * GIB)
    return row


def loss(devices, size, collective="psum"):
    return Row("h100", devices, devices * 4096, {"loss.collective": collective}, loss_bytes=size)


def many():
    grid = itertools.product(
        ("h100", "tpu-v5e"), ("ppermute", "psum", "all_gather"), ("none", "full"), (8, 16, 64, 256)
    )
    return [
        step(n, 8 + i, target, 256, {"loss.collective": c, "memory.remat": r}, loss_bytes=n << 20)
        for i, (target, c, r, n) in enumerate(grid)
    ]


def search():
    return [step(gib=30, examples=1), step(gib=56, examples=2, answer=True), step(gib=90)]


def priced(hours, price, **keys):
    figures = dict(step_seconds=hours, examples_per_second=1 / hours, run_steps=3600)
    figures |= dict(run_hours=hours, run_hours_range=[hours / 2, 2 * hours])
    cost = hours * price
    return step(run_cost=cost, run_cost_range=[cost / 2, 2 * cost], **figures, **keys)


REFUSED = Row("tpu-v5e", 8, 64, error="RESOURCE_EXHAUSTED", fits=False, capacity_bytes=GIB)
CASES = {  # Rows, and how many plots they give.
    "one row": ([step(measured_bytes=21 * GIB)], 1),
    "loss alone": ([loss(8, 36 << 20), loss(128, 9 * GIB)], 1),
    "errors": ([REFUSED, step(), Row("h100", 3, 64, error="64 is no multiple of 3")], 2),
    "only errors": ([REFUSED], 0),
    "zero bytes": ([Row("cpu", 1, 1, {}, 0, dict.fromkeys(PARTS, 0), loss_bytes=0)], 1),
    "48 rows": (many(), 2),
    "timed": ([step(step_seconds=0.2), step(gib=70, step_seconds=0.1), REFUSED], 2),
    "priced": ([priced(2, 0), step()], 3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASES)
def test_the_page_holds_all_that_the_text_does_and_links_to_nothing(name):
    rows, plot_count = CASES[name]
    page = Page(rows)
    cells = [*table.summary(rows)[1], *table.breakdown(rows)[1], table.remarks(rows)]
    assert set(itertools.chain(*cells)) <= set(page.texts)
    assert page.tags.count("svg") == plot_count
    assert not {"script", "link", "img", "image"} & set(page.tags)
    assert all(x.startswith("#") for key, x in page.attributes if key.endswith(("href", "src")))


@pytest.mark.filterwarnings("error")
def test_text_from_the_user_is_shown_as_written():
    text = "_<b>$a^$ & 猫"
    keys = dict(target=text, settings={text: text}, error=text, notes=[text])
    page = Page([priced(1, 1, **keys), loss(2, 1)], title=text)
    assert "b" not in page.tags
    assert page.texts.count(f"{text}={text}") == 2  # In a legend, and beside a bar.


def crowded(target, settings, answer):
    """Returns a row that has every figure, each of them long."""
    row = priced(123_456, 1000, devices=4096, target=target, settings=settings, answer=answer)
    for field in dataclasses.fields(row):
        if field.type == int | None and vars(row)[field.name] is None:
            setattr(row, field.name, 123_456_789_012)
    row.time_parts = dict.fromkeys(TIME_PARTS, 1)
    row.step_seconds_range, row.measured_step_seconds, row.mfu = [1e-4, 1e4], 1234.5, 0.5
    others = dict(settings=dict.fromkeys(settings, "inputs+activations+optimizer"), slowdown=0.5)
    row.runners_up = [others | dict(peak_bytes=GIB, compiled=False)]
    row.notes = ["A long note. " * 20]
    return row


@pytest.mark.parametrize("target", ["h100", "cards/of/our/own/" * 5 + "a100.toml"])
@pytest.mark.parametrize("keys", [0, 1, 2, 8])
def test_no_line_is_wider_than_120_columns_and_no_figure_is_lost(target, keys):
    names = [f"memory.lever_{number}" for number in range(keys)]
    rows = [crowded(target, dict.fromkeys(names, x), x == "psum") for x in ("psum", "ppermute")]
    text = table.render([Row("h100", 3, error="It is no multiple of 3."), *rows])
    assert max(map(len, text.splitlines())) <= 120
    for make in table.summary, table.breakdown, table.times, table.whole_runs, table.time_parts:
        headings, cells = make(rows)
        assert all(word in text for word in re.findall(r"\w+", " ".join(headings[2:])))
        assert all(cell in text for cell in itertools.chain(*cells))


def test_rows_with_many_settings_keep_their_numbers_in_every_table():
    rows = [
        step(gib=10 + x, settings={f"memory.lever_{n}": x for n in range(8)}, step_seconds=x)
        for x in (0, 5)
    ]
    text = table.render(rows)
    assert "Row 2: h100:8, batch 2,048, memory.lever_0=5," in text
    assert re.search(r"^ +2 +15.00 GiB", text, re.MULTILINE)
    assert re.search(r"^ +2 +5.00 s$", text, re.MULTILINE)


def test_flags_in_a_note_stay_on_one_line():
    flags = "--config.memory.microbatch=64 --config.memory.remat=full --config.loss.tile=512"
    assert flags in table.render([step(notes=[f"{'word ' * 12}{flags} (estimated)"])])


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (
            [priced(2, 10)],
            ["It fits on h100:8.", "2.00 hours (1.00 to 4.00)", "20.0 (10.0 to 40.0)"],
        ),
        ([step(gib=59, notes=["Add this."])], ["It does not fit.", "59.00 GiB", "Add this."]),
        ([step(gib=90), REFUSED, step(gib=70)], ["Nothing fits.", "needs 70.00 GiB"]),
        (
            [priced(1, 9), priced(2, 1, target="l4"), priced(0.1, 1, gib=70, target="t4")],
            [
                "2 of 3 plans fit.",
                "fastest, by prediction, is h100",
                "cheapest, by prediction, is l4",
            ],
        ),
        (CASES["loss alone"][0], ["The loss alone takes 36.0 MiB to 9.00 GiB of each device."]),
    ],
)
def test_the_verdict(rows, said):
    sentences = verdict.sentences(rows)
    assert sentences[0] == said[0]
    assert all(words in " ".join(sentences) for words in said)


def test_the_page_opens_with_its_verdict():
    texts = [text for text in Page([REFUSED]).texts if text]
    assert texts[texts.index("config.py") + 1 :][:2] == ["Verdict", "It does not fit."]


def test_the_margin_is_drawn_from_the_limit_to_the_capacity(figure):
    row = step()
    for plot, axis in (plots.stacks, 0), (plots.scaling, 1):
        [band] = figure(plot, [row]).axes[0].collections
        assert set(band.get_paths()[0].vertices[:, axis].astype(int)) == {row.limit, 60 * GIB}


def test_hours_and_cost_are_plotted_with_their_ranges(figure):
    hours, cost = figure(plots.costs, [priced(2, 10), step(), priced(4, 1)]).axes
    assert [bar.get_width() for bar in hours.patches] == [2, 4]
    assert [bar.get_width() for bar in cost.patches] == [20, 4]
    assert [list(line.get_xdata()) for line in cost.lines] == [[10, 40], [2, 8]]


def test_a_search_is_plotted_by_its_answer(figure):
    (axes,) = figure(plots.scaling, search()).axes
    line, capacity = axes.lines
    assert line.get_xydata().tolist() == [[8, 56 * GIB]]
    assert set(capacity.get_ydata()) == {60 * GIB}


@pytest.mark.parametrize(("low", "scale"), [(0, "linear"), (1 << 20, "log"), (GIB // 2, "linear")])
def test_every_point_is_within_the_axes(figure, low, scale):
    (axes,) = figure(plots.scaling, [loss(32, GIB), loss(8, low)]).axes
    assert axes.get_yscale() == scale
    assert axes.lines[0].get_xydata().tolist() == [[8, low], [32, GIB]]
    assert axes.get_ylim()[0] <= low < GIB < axes.get_ylim()[1]


def test_bytes_sent_are_plotted_beside_memory(figure):
    rows = [dataclasses.replace(loss(n, GIB), collective_bytes=n * GIB) for n in (8, 32)]
    memory, sent = figure(plots.scaling, rows).axes
    assert memory.lines[0].get_xydata().tolist() == [[8, GIB], [32, GIB]]
    assert sent.lines[0].get_xydata().tolist() == [[8, 8 * GIB], [32, 32 * GIB]]
    assert sent.get_title("left") == "h100, bytes sent (compiled)"
    assert sent.get_subplotspec().rowspan == memory.get_subplotspec().rowspan


def test_lines_that_coincide_differ_in_more_than_colour(figure):
    (axes,) = figure(plots.scaling, [loss(n, GIB, c) for c in "ab" for n in (8, 32)]).axes
    below, above = axes.lines
    assert below.get_marker() != above.get_marker()
    assert below.get_markersize() > above.get_markersize()
    assert below.get_linestyle() != above.get_linestyle()


def test_parts_stack_up_to_the_peak_beside_each_rows_capacity(figure):
    rows = [step(gib=20), dataclasses.replace(step(gib=70), capacity_bytes=30 * GIB)]
    (axes,) = figure(plots.stacks, rows).axes
    assert [bar.get_x() + bar.get_width() for bar in axes.containers[-1]] == [20 * GIB, 70 * GIB]
    assert list(axes.lines[0].get_xdata()) == [60 * GIB] * 2 + [30 * GIB] * 2
    assert [text.get_text() for text in axes.texts] == ["20.00 GiB", "70.00 GiB, does not fit"]


def test_the_front_joins_the_rows_that_fit_and_are_not_beaten(figure):
    choices = {(10, 9): True, (20, 3): True, (30, 2): True, (25, 4): False, (30, 3): False}
    choices[70, 1] = False  # The fastest does not fit.
    rows = [step(gib=gib, step_seconds=seconds) for gib, seconds in choices]
    (axes,) = figure(plots.tradeoff, [step(), *rows]).axes
    front, *points = (line.get_xydata().tolist() for line in axes.lines)
    assert points == [[[gib * GIB, seconds]] for gib, seconds in choices]
    assert front == [[gib * GIB, seconds] for (gib, seconds), best in choices.items() if best]
    assert [text.get_text() for text in axes.texts] == list("123456")


def test_different_batches_are_compared_by_the_time_of_an_example(figure):
    rows = [step(gib=10, examples=1, step_seconds=8), step(gib=20, examples=4, step_seconds=16)]
    (axes,) = figure(plots.tradeoff, rows).axes
    assert axes.lines[0].get_xydata().tolist() == [[10 * GIB, 1], [20 * GIB, 0.5]]


def test_there_is_no_front_if_nothing_fits(figure):
    (axes,) = figure(plots.tradeoff, [step(gib=70, step_seconds=1)]).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[70 * GIB, 1]]]


def test_a_plot_is_a_reproducible_file_on_white():
    rows = CASES["loss alone"][0]
    svg = plots.scaling(rows)
    assert svg == plots.scaling(rows)
    assert "h100, loss alone (compiled)" in ElementTree.fromstring(svg).itertext()
    assert re.search("fill: (#?\\w+)", svg)[1] == "#ffffff"


def test_matplotlib_is_not_imported_until_a_report_is_made():
    code = "import sys, jaxmem.planner.report.page; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
