"""Runs each command line on its input in a fork, so that fleetctl is imported only once.

A line is a JSON list: the file for the command's output, and then its arguments. The exit status
is written in reply.
"""

import importlib
import json
import os
import sys

from fleetctl.main import main


def serve():
    for name in ("import_", "imports", "report", "close"):
        importlib.import_module(f"fleetctl.commands.{name}")
    for line in sys.stdin:
        output, *arguments = json.loads(line)
        if not (child := os.fork()):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            sys.argv = ["fleetctl", *arguments]
            main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
