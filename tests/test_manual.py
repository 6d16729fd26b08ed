"""The manual's links and commands point at things that exist."""

import re
import tomllib

import pytest
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `a.b` & C\n[1](#ab--c) [2](a.md#code) [3](b.md)\n```sh\n# code\n```\n")
    assert broken_links(page) == ["a.md#code", "b.md"]


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


@each_page
def test_commands_name_files_and_extras_that_exist(page):
    text = page.read_text()
    files = re.findall(r"(?<![\w/])(?:benchmarks|configs|examples|tests)/[\w/]+\.py", text)
    assert [file for file in files if not (ROOT / file).exists()] == []

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r'"\.\[([\w,-]+)\]"', text):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])
    assert "jaxmem[" not in text  # The project is on no index, so pip cannot find it by name.


def test_the_source_cites_only_pages_that_exist():
    files = [*ROOT.glob("jaxmem/**/*.py"), *ROOT.glob("trainers/**/*.py")]
    cited = {page for file in files for page in re.findall(r"docs/\w+\.md", file.read_text())}
    assert cited
    assert [page for page in cited if not (ROOT / page).exists()] == []
