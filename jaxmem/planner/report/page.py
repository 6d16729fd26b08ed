"""Rows as one HTML page that needs no network and no scripts."""

from collections.abc import Iterable, Sequence
from html import escape

from jaxmem.planner.report import markup, table, verdict
from jaxmem.planner.report.layout import Table
from jaxmem.planner.row import Row


def render(
    rows: Sequence[Row], title: str, conclusions: Sequence[str] = (), commands: Sequence[str] = ()
) -> str:
    """Returns a page: the verdict, the tables, the plots that these rows allow, and the remarks."""
    from jaxmem.planner.report import plots  # Matplotlib is slow to import.

    headline, *reasons = verdict.sentences(rows)
    opening = f'<p class="verdict">{escape(headline)}</p>\n' + markup.paragraphs(
        [*reasons, *conclusions]
    )
    opening += "".join(f"<pre>{escape(command.strip())}</pre>\n" for command in commands)
    summary = markup.paragraphs([table.shared_settings(rows)]) + _table(table.summary(rows), rows)
    sections = {"Verdict": opening, "Summary": summary}

    costs = plots.costs(rows)
    if costs:
        whole_runs = _table(table.whole_runs(rows), [row for row in rows if row.run_hours])
        sections["The whole run"] = markup.wide(costs) + whole_runs

    timed = table.timed(rows)
    if timed:
        predicted = [row for row in rows if row.step_seconds]
        parts = _table(table.time_parts(rows), predicted) if predicted else ""
        sections["Predicted time"] = _table(table.times(rows), timed) + parts

    tradeoff = plots.tradeoff(rows)
    if tradeoff:
        lead = "<p>The front joins the rows that fit and that no other beats in both.</p>"
        key = _items(
            f"{row.hardware}, batch {row.batch_size or 1:,}, {plots.variant(row)}"
            for row in plots.tradeoff_rows(rows)
        )
        sections["Memory against time"] = f"{lead}{markup.wide(tradeoff)}<ol>\n{key}</ol>"

    has_several_counts = len({row.devices for row in rows}) > 1
    scaling = plots.scaling(rows) if has_several_counts else None
    if scaling:
        searched = any(row.answer for row in rows)
        lead = "<p>Each point is the search's answer, if it has one.</p>" if searched else ""
        sections["Memory and bytes sent against device count"] = lead + markup.wide(scaling)

    stacks = plots.stacks(rows)
    if stacks:
        parts = _table(table.breakdown(rows), [row for row in rows if row.parts])
        sections["Where the memory goes"] = markup.wide(stacks) + parts

    sections["Remarks"] = f"<ul>\n{_items(table.remarks(rows))}</ul>"
    header = f"<h1>Memory plan</h1>\n<p><code>{escape(title)}</code></p>"
    return markup.page(f"Memory plan: {title}", header, sections)


def _items(texts: Iterable[str]) -> str:
    return "".join(f"<li>{escape(text)}</li>\n" for text in texts)


def _table(contents: Table, rows: Sequence[Row]) -> str:
    """Returns the table, with each line coloured by the verdict of its row."""
    headings = "".join(f"<th>{escape(text)}</th>" for text in contents.headings)
    lines = [f"<tr>{headings}</tr>"]
    for row, texts in zip(rows, contents.cells, strict=True):
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        lines.append(f"<tr{_css_class(row)}>{cells}</tr>")
    return markup.wide("<table>\n" + "\n".join(lines) + "\n</table>")


def _css_class(row: Row) -> str:
    if row.error or row.fits is False:
        return ' class="failed"'
    return ' class="answer"' if row.answer else ""
