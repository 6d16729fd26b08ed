"""The frame and the style sheet of a report, which needs no network and no scripts."""

from collections.abc import Iterable, Mapping
from html import escape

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


def page(title: str, header: str, sections: Mapping[str, str], more_css: str = "") -> str:
    """Returns a whole page. `title` is plain text, and the header and the sections are HTML."""
    body = "\n".join(f"<section><h2>{h}</h2>\n{html}</section>" for h, html in sections.items())
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_CSS}{more_css}</style>
</head>
<body><main>
{header}
{body}
</main></body>
</html>
"""


def wide(html: str) -> str:
    """Returns a table or a plot in a box that scrolls on a narrow screen."""
    return f'<div class="wide">{html}</div>'


def paragraphs(texts: Iterable[str]) -> str:
    """Returns plain texts as paragraphs, without the empty ones."""
    return "".join(f"<p>{escape(text)}</p>\n" for text in texts if text)
