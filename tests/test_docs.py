"""The manual's examples run, and what it refers to exists.

They run in a folder with the files of `example_files`. A `console` block must print what it shows,
where `...` stands for anything. A command that ends in `# needs TOOL` is skipped without the tool.
"""

import functools
import importlib.util
import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from samebits.cli import COMMANDS
from samebits.formats.onnx.custom import CUSTOM_OPERATORS
from tests.support.command import samebits
from tests.support.example_files import write_example_files
from tests.support.examples import FENCE, examples, execute
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These build libraries, or start workers or a framework.
SLOW_PAGES = {"deploying.md", "gpu.md", "pytorch.md", "quantizing.md", "stablehlo.md"}
BEYOND_CI = {"vela", "iree-compile"}
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@functools.cache
def make_targets():
    return set(re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.M))


def run_command(line, shown=""):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":  # CI is made of these, and they would call this test again
        assert arguments[0] in make_targets()
    elif program == "samebits":
        done = samebits(*arguments)
        finds_a_fault = arguments[0] in ("diff", "check") and "careless" in line
        assert done.status == (finds_a_fault and "--fix" not in line), done.stdout + done.stderr
        assert_shows(done.stderr + done.stdout, shown)
    else:
        printed = execute(sys.executable if program == "python" else program, *arguments)
        assert_shows(printed, shown)


def assert_shows(printed, shown):
    pieces = (r"\s*".join(map(re.escape, piece.split())) for piece in shown.split("..."))
    assert re.search(".*".join(pieces), printed, re.S), printed


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    return folder, write_example_files(folder)


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, id=x.name, marks=[pytest.mark.slow] * (x.name in SLOW_PAGES)) for x in PAGES],
)
def test_examples(page, example_files, tmp_path, monkeypatch, subtests):
    folder, names = example_files
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    with mock.patch.dict(CUSTOM_OPERATORS), mock.patch.dict(os.environ), ExitStack() as undo:
        for start, run in examples(page, dict(names), undo, run_command):
            with subtests.test(start):
                run()


def test_few_commands_need_what_ci_lacks():
    marked = {tool for page in PAGES for tool in re.findall(r"# needs (\S+)", page.read_text())}
    assert marked == BEYOND_CI


@functools.cache
def options_of(command):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", samebits(command, "--help").stdout))


def exists(code):
    """Whether the target, command, options or files that a piece of running text names do."""
    match code.split():
        case ["make", target, *_]:
            return target in make_targets()
        case ["samebits", command, *rest] | [command, *rest] if command in COMMANDS:
            return {word for word in rest if re.match("--?[a-z]", word)} <= options_of(command)
        case ["python", "-m", module, *_]:
            return importlib.util.find_spec(module)
        case [option, *_] if re.fullmatch("--[a-z-]+", option):
            return any(option in options_of(command) for command in COMMANDS)
    return all(any(ROOT.glob(path)) for path in re.findall(r"(?<!\S)tests/[\w/.*-]+", code))


@every_page
def test_commands_in_the_text_exist(page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    quoted = re.findall("`([^`]+)`", FENCE.sub("", page.read_text()))
    assert [code for code in quoted if not exists(code)] == []


def anchors(page):
    headings = re.findall("^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links(page):
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())
    ):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_source_that_the_architecture_page_names_exists():
    source = ROOT / "src/samebits"
    paths = re.findall(r"`(\w+)(/[\w/.]+|\.py)`", (ROOT / "docs/architecture.md").read_text())
    ours = [top + rest for top, rest in paths if rest == ".py" or (source / top).is_dir()]
    assert ours and [path for path in ours if not (source / path).exists()] == []


def test_every_page_is_listed_in_the_readme():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_readmes_figures_stand_on_the_pages_that_it_links():
    rows = re.findall(r"^\| \[.*?\]\((.*?)\).*\| (.*\d.*) \|$", PAGES[0].read_text(), re.M)
    figures = [(page, x) for page, text in rows for x in re.findall(r"\d[\d,.]*\d", text)]
    assert figures
    assert [(page, x) for page, x in figures if x not in (ROOT / page).read_text()] == []
