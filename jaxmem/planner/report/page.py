"""Rows as one HTML page that needs no network and no scripts."""

from collections.abc import Iterable, Sequence
from html import escape

from jaxmem.planner.report import table, verdict
from jaxmem.planner.report.layout import Table
from jaxmem.planner.row import Row

_CSS = """
body { margin: 0; background: #f5f7fa; color: #1f2933; font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1180px; margin: auto; padding: 32px 20px; }
h1 { margin: 0; font-size: 26px; }
h2 { margin: 0 0 8px; font-size: 18px; }
p { margin: 0 0 12px; color: #52606d; }
p, li { overflow-wrap: anywhere; }
ol { columns: 2 420px; font-size: 13px; }
ul { margin: 0; padding-left: 20px; }
section { margin-top: 20px; padding: 20px 24px; background: white;
          border: 1px solid #e4e7eb; border-radius: 10px; }
.wide { overflow-x: auto; }
svg { display: block; width: 100%; min-width: 680px; max-width: 1040px; height: auto;
      margin: 0 auto 12px; }
table { width: 100%; border-collapse: collapse; font-size: 13px;
        font-variant-numeric: tabular-nums; }
th, td { padding: 5px 8px; text-align: right; }
th { color: #52606d; vertical-align: bottom; }
td { border-top: 1px solid #e4e7eb; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
.verdict { color: #1f2933; font-size: 22px; font-weight: 600; }
pre { margin: 0 0 12px; white-space: pre-wrap; overflow-wrap: anywhere; }
tr.failed { background: #fef3f2; color: #b42318; }
tr.answer { background: #ecfdf3; font-weight: 600; }
"""


def render(
    rows: Sequence[Row], title: str, conclusions: Sequence[str] = (), commands: Sequence[str] = ()
) -> str:
    """Returns a page: the verdict, the tables, the plots that these rows allow, and the remarks."""
    from jaxmem.planner.report import plots  # Matplotlib is slow to import.

    headline, *reasons = verdict.sentences(rows)
    opening = f'<p class="verdict">{escape(headline)}</p>\n' + _paragraphs([*reasons, *conclusions])
    opening += "".join(f"<pre>{escape(command.strip())}</pre>\n" for command in commands)
    summary = _paragraphs([table.shared_settings(rows)]) + _table(table.summary(rows), rows)
    sections = {"Verdict": opening, "Summary": summary}

    costs = plots.costs(rows)
    if costs:
        whole_runs = _table(table.whole_runs(rows), [row for row in rows if row.run_hours])
        sections["The whole run"] = _wide(costs) + whole_runs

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
        sections["Memory against time"] = f"{lead}{_wide(tradeoff)}<ol>\n{key}</ol>"

    has_several_counts = len({row.devices for row in rows}) > 1
    scaling = plots.scaling(rows) if has_several_counts else None
    if scaling:
        searched = any(row.answer for row in rows)
        lead = "<p>Each point is the search's answer, if it has one.</p>" if searched else ""
        sections["Memory and bytes sent against device count"] = lead + _wide(scaling)

    stacks = plots.stacks(rows)
    if stacks:
        parts = _table(table.breakdown(rows), [row for row in rows if row.parts])
        sections["Where the memory goes"] = _wide(stacks) + parts

    sections["Remarks"] = f"<ul>\n{_items(table.remarks(rows))}</ul>"
    body = "\n".join(f"<section><h2>{h}</h2>\n{html}</section>" for h, html in sections.items())
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Memory plan: {escape(title)}</title>
<style>{_CSS}</style>
</head>
<body><main>
<h1>Memory plan</h1>
<p><code>{escape(title)}</code></p>
{body}
</main></body>
</html>
"""


def _wide(html: str) -> str:
    return f'<div class="wide">{html}</div>'


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>\n" for text in texts if text)


def _items(texts: Iterable[str]) -> str:
    return "".join(f"<li>{escape(text)}</li>\n" for text in texts)


def _table(contents: Table, rows: Sequence[Row]) -> str:
    """Returns the table, with each line coloured by the verdict of its row."""
    headings = "".join(f"<th>{escape(text)}</th>" for text in contents.headings)
    lines = [f"<tr>{headings}</tr>"]
    for row, texts in zip(rows, contents.cells, strict=True):
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        lines.append(f"<tr{_css_class(row)}>{cells}</tr>")
    return _wide("<table>\n" + "\n".join(lines) + "\n</table>")


def _css_class(row: Row) -> str:
    if row.error or row.fits is False:
        return ' class="failed"'
    return ' class="answer"' if row.answer else ""
