"""Doing what a page of the manual tells its reader to do, and checking the output that it shows.

A block after "as `NAME`:" is saved under that name. Each `$` line of a `console` block is run. `sh`
blocks are for the steps that no test can take.
"""

import contextlib
import re
import shlex
import time
from typing import NamedTuple

from tests.support.processes import FLEETCTL, REPO, Process, fleetctl

_BLOCK = re.compile(r"(?:as\s`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```", re.M | re.S)
_FIGURE = re.compile(r"<?\d[\d.,]*(?:[hms]\d+)*[hmsk]?")


class Step(NamedTuple):
    """A command and the output shown for it, or a file's name and its text."""

    command: str
    file: str
    text: str


def steps(page):
    for file, language, block in _BLOCK.findall((REPO / "docs" / page).read_text()):
        if file:
            yield Step("", file, block)
        elif language == "console":
            for each in re.split(r"(?m)^\$ ", re.sub(r"\\\n *", "", block))[1:]:
                command, _, shown = each.partition("\n")
                yield Step(command, "", shown)


def matches(shown, printed, *, figures=True):
    """Spacing does not count, and a line of `...` stands for any lines."""

    def bare(text):
        text = " ".join(re.sub("─+", "─", text).split())
        return text if figures else _FIGURE.sub("0", text)

    parts = (re.escape(bare(part)) for part in re.split(r"(?m)^\.\.\.$", shown))
    return bool(re.fullmatch(".*".join(parts), bare(printed)))


class Reader(contextlib.ExitStack):
    """Takes a page's steps in order. `changes` maps the page's addresses and names to the test's.

    `tools` maps a program's name to a function that takes its arguments and returns its output.
    """

    def __init__(self, page, folder, changes, *, tools=None, env=None):
        super().__init__()
        self.folder, self.changes = folder, changes
        self.tools, self.env = tools or {}, env or {}
        self.left = list(steps(page))
        self.daemons = []
        folder.mkdir(exist_ok=True)

    def follow(self, *, before=None, live=False):
        """Take the steps up to the command that has `before` in it, or all of them.

        On a `live` fleet the figures depend on the moment, so only the words are compared, and a
        command that only reads is repeated until they agree.
        """
        assert not before or any(before in step.command for step in self.left), before
        while self.left and not (before and before in self.left[0].command):
            command, file, text = map(self._changed, self.left.pop(0))
            if file:
                (self.folder / file).write_text(text)
                continue
            reads = re.search(r"fleetctl (status|hosts|report|jobs|agent sample)", command)
            deadline = time.monotonic() + (90 if live and reads else 0)
            while not matches(text, printed := self._run(command), figures=not live):
                assert time.monotonic() < deadline, f"$ {command}\n{printed}"
                time.sleep(1)

    def _changed(self, text):
        pattern = "|".join(map(re.escape, self.changes))
        return re.sub(pattern, lambda found: self.changes[found[0]], text)

    def _run(self, command):
        program, *words = shlex.split(command)
        if program in self.tools:
            return self.tools[program](*words)
        assert program == "fleetctl", command
        if words[-1] == "&":
            log = self.folder / f"daemon-{len(self.daemons)}.log"
            start = ["env", f"--chdir={self.folder}", *FLEETCTL, *words[:-1]]
            self.daemons.append(self.enter_context(Process(start, log, env=self.env)))
            return ""
        # Only an agent's checks need the devices, whose library is found at a process's start.
        result = fleetctl(*words, cwd=self.folder, env="agent.toml" in words and self.env)
        return result.stderr + result.stdout
