"""The manual's links lead somewhere, and its examples on the demo's model run."""

import re
import shlex
from pathlib import Path

import pytest

from samebits.demo.story import Story
from tests.support.command import samebits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    texts = (page.read_text() for page in PAGES)
    found = (
        block for text in texts for block in re.findall(f"```{language}\n(.*?)```", text, re.S)
    )
    return [block for block in found if "keywords." in block]


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    Story(folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_listed_in_the_readme():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


@pytest.mark.parametrize("code", blocks("python"), ids=lambda _: "")
def test_python_examples(code, demo_files, monkeypatch):
    monkeypatch.chdir(demo_files)
    exec(code, {})


@pytest.mark.parametrize("line", [line for block in blocks("sh") for line in block.splitlines()])
def test_commands(line, demo_files, monkeypatch):
    monkeypatch.chdir(demo_files)
    program, *arguments = shlex.split(line, comments=True)
    assert (program, samebits(*arguments).status) == ("samebits", int("careless" in line))
