"""The examples in the docs run, and the docs cover every flag."""

import importlib.util
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from jaxlin import source_files
from jaxlin.commands import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = ("probing.md", "python.md")


def find_code_blocks(page, *languages):
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page.read_text(), re.DOTALL)


def parse_commands(code):
    """Returns the arguments of each line, which must call jaxlin."""
    commands = [shlex.split(line, comments=True) for line in code.splitlines()]
    assert {command[0] for command in commands} == {"jaxlin"}
    return [command[1:] for command in commands]


@pytest.mark.optimized
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
        for page in PAGES
        if find_code_blocks(page, "python", "sh")
    ],
)
def test_page_examples_run(page):
    """Blocks marked `python` or `sh` run in order. Those that need a network or a cluster are marked otherwise."""
    namespace = {}
    for language, code in find_code_blocks(page, "python", "sh"):
        if language == "sh":
            for arguments in parse_commands(code):
                assert main.dispatch_command(arguments) == 0
        # The examples for other frameworks run where those are installed.
        elif all(map(importlib.util.find_spec, re.findall(r"^import (torch|flax)", code, re.MULTILINE))):
            exec(code, namespace)


def apply_diff(diff):
    header, *lines = diff.splitlines()
    path = Path(header.removeprefix("--- "))
    old, new = ("\n".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_extension_guide_adds_a_loss_and_a_reader_to_a_copy_of_the_package(python):
    shutil.copytree(source_files.PACKAGE_DIRECTORY, "jaxlin")
    rows = [f"[[rows]]\nwidth = {index % 2 + index / 100}\nlabel = '{'ab'[index % 2]}'" for index in range(40)]
    Path("flowers.toml").write_text("\n".join(rows))
    for language, code in find_code_blocks(ROOT / "docs/extending.md", "py", "diff", "console"):
        if language == "py":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "diff":
            apply_diff(code)
        else:
            for arguments in parse_commands(code):
                outcome = python("-m", "jaxlin", *arguments)
                assert outcome.exit_code == 0, outcome.err
    summary = json.loads(Path("runs/squared/summary.json").read_text())
    assert (summary["loss"], summary["status"]) == ("squared_svm", "converged")
    assert summary["train_accuracy"] > 0.95
    assert [line.split(",")[0].strip('"') for line in outcome.out.splitlines()[1:]] == list("ab" * 20)


def test_manual_names_every_flag(capsys):
    for command in main.COMMANDS:
        main.dispatch_command([command, "--help"])
    flags = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE))
    assert len(flags) > 40
    assert flags - set(re.findall(r"--\w+", (ROOT / "docs/commands.md").read_text())) == set()


def slugify_headings(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_point_to_existing_files_and_headings(page):
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not fragment or fragment in slugify_headings(target), (path, fragment)
