"""Runs each command line on its input in a fork, so that fleetctl is imported only once.

A line is a JSON list: the file for the command's output, and then its arguments. The exit status
is written in reply.
"""

import gc
import importlib
import json
import os
import pkgutil
import sys

import fleet_cost
import fleet_rules
from fleet_collector import analysis, ledger, replay
from fleetctl.main import main


def _run():
    try:
        main()
    except SystemExit as end:  # tearing down the interpreter would take longer than the command
        sys.stdout.flush()
        os._exit(end.code or 0)


def serve():
    for name in ("import_", "imports", "report", "close", "archive"):
        importlib.import_module(f"fleetctl.commands.{name}")
    for package in (fleet_cost, fleet_rules, analysis, ledger, replay):  # those imported on demand
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    importlib.import_module("duckdb")
    gc.freeze()
    for line in sys.stdin:
        output, *arguments = json.loads(line)
        if not (child := os.fork()):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            sys.argv = ["fleetctl", *arguments]
            _run()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
