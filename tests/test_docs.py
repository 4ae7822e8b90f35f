"""The manual matches the product."""

import functools
import re

import pytest
import typer

from fleetctl.main import COMMANDS, GROUPS, command
from scripts import config_reference
from tests.support.processes import REPO, fleetctl

PAGES = [*REPO.glob("*.md"), *REPO.glob("docs/*.md")]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
# Where an option stands alone, it is taken for one of ours, except on these pages and for these.
OF_OTHER_PROGRAMS = {"engines.md", "advisor.md"}
FOREIGN_OPTIONS = {
    "--json",
    "--noheader",
    "--parsable",
    "--query-file-limit",
    "--query-gpu",
    "--set-file",
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(FENCED, "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings}


def test_the_configuration_reference_is_current():
    """Run `python scripts/config_reference.py` to mend this."""
    assert config_reference.PAGE.read_text() == config_reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_product_names_exist():
    folders = ("agent", "cli", "collector", "core", "cost", "rules", "deploy", "systemd")
    suffixes = {".py", ".html", ".yaml", ".toml", ".conf"}
    files = (
        path for each in folders for path in (REPO / each).rglob("*") if path.suffix in suffixes
    )
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert [name for name in named if not (REPO / name).exists()] == []


def test_the_readme_lists_every_page_and_command():
    readme = (REPO / "README.md").read_text()
    assert [page.name for page in REPO.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
    assert [name for name in COMMANDS if not re.search(f"`(fleetctl )?{name}\\b", readme)] == []


def test_the_help_gives_each_command_one_line_under_its_job():
    lines = [line.split(None, 1) for line in fleetctl("--help").stdout.splitlines() if line]
    expected = [
        row
        for title, group in GROUPS.items()
        for row in (f"{title}:".split(None, 1), *map(list, group.items()))
    ]
    assert lines[-1 - len(expected) : -1] == expected


@functools.cache
def parser(name):
    return typer.main.get_command(command(name))


def options(parsed):
    own = {flag for each in parsed.params for flag in (*each.opts, *each.secondary_opts)}
    return own | {"--help"}


def all_options(parsed):
    return options(parsed).union(*map(all_options, getattr(parsed, "commands", {}).values()))


def code_of(page):
    """Return the lines of a page's shell blocks, and its spans of code."""
    text, lines = page.read_text().replace("\\\n", " "), []
    for language, block in re.findall(FENCED, text):
        if language == "sh":
            lines += block.splitlines()
        lines += re.findall(r"^\$ (.*)", block, re.M)
    spans = re.findall(r"`([^`]+)`", re.sub(FENCED, "", text))
    return lines, [" ".join(span.split()) for span in spans]


def faults_of(line):
    """Yield what does not exist, in each use of fleetctl on a line."""
    for rest in re.findall(r"(?:^|[|&;(] ?|/bin/|-- |sudo |\d )fleetctl ([a-z][^|&;#>]*)", line):
        name, *words = rest.split()
        if name not in COMMANDS:
            yield name
            continue
        parsed = parser(name)
        known = options(parsed)
        if hasattr(parsed, "commands") and words and re.fullmatch("[a-z]+", words[0]):
            if words[0] not in parsed.commands:
                yield f"{name} {words[0]}"
                continue
            known = options(parsed.commands[words[0]])
        flags = (word.partition("=")[0] for word in words if re.match("--?[a-z]", word))
        yield from (f"{name} {flag}" for flag in flags if flag not in known)


def test_a_wrong_command_or_option_is_found():
    line = "fleetctl reprot; sudo fleetctl agent walk | fleetctl tokens create x --rol=admin -c f"
    assert list(faults_of(line)) == ["reprot", "agent walk", "tokens --rol"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_options_shown_exist(page):
    """An option of another program goes in FOREIGN_OPTIONS."""
    lines, spans = code_of(page)
    spans += [f"fleetctl {span}" for span in spans if span.partition(" ")[0] in COMMANDS]
    assert [fault for line in lines + spans for fault in faults_of(line)] == []
    if page.name not in OF_OTHER_PROGRAMS:
        known = {"--version"}.union(*(all_options(parser(name)) for name in COMMANDS))
        alone = {re.split("[ =]", span)[0] for span in spans if re.match("--[a-z]", span)}
        assert alone - known - options_of_scripts() - FOREIGN_OPTIONS == set()


@functools.cache
def options_of_scripts():
    sources = (
        path for folder in ("benchmarks", "tests/soak") for path in REPO.glob(f"{folder}/**/*.py")
    )
    return {flag for path in sources for flag in re.findall(r'"(--[a-z-]+)"', path.read_text())}
