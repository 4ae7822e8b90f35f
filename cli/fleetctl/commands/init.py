"""`fleetctl init`."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from fleet_core.bundled import bundled
from fleet_core.errors import InputError
from fleet_core.settings import check_url
from fleet_core.text import printable
from fleetctl import terminal
from fleetctl.files import write_files
from fleetctl.options import Format, FormatOption

app = typer.Typer()

_PROGRAM = "/usr/bin/env fleetctl"
_BROKER = '"mqtt://127.0.0.1:1883"'
_HIDDEN_BY_THE_SANDBOX = ("/home", "/root", "/tmp", "/var/tmp", "/run/user")
_STEPS = """\
Wrote {count} files to {folder}. To install the agent, as root:

  cd {folder}
  install -D -m 644 fleetctl.sysusers /etc/sysusers.d/fleetctl.conf
  systemd-sysusers
  install -d -m 700 /etc/fleetctl/credentials
  install -m 644 agent.toml /etc/fleetctl/
  install -m 644 fleetctl-agent.service /etc/systemd/system/

Edit /etc/fleetctl/agent.toml. If the broker wants a certificate, install the files that [mqtt]
names: certificates beside agent.toml with mode 644, and the key in credentials/. Then:

  systemctl enable --now fleetctl-agent
  fleetctl doctor

For the collector, do the same with collector.toml and fleetctl-collector.service. Install
fleetctl-backup.service and fleetctl-backup.timer there too, and enable the timer.
mosquitto.conf and mosquitto.acl set up a broker with mutual TLS, which both need first.
prometheus-rules.yaml is for a Prometheus that watches the collector."""


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path("fleetctl-setup"),
    broker: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The broker, such as mqtts://mqtt.example.com."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Write out systemd units for this installation, and example configuration.

    Nothing is installed or started.
    """
    command = _own_command()
    changes = {_PROGRAM: " ".join(map(_unit_word, command))}
    if broker is not None:
        changes[_BROKER] = json.dumps(_checked(broker), ensure_ascii=False)
    texts = {path.name: path.read_text() for path in sorted(bundled("systemd").iterdir())}
    for old, new in changes.items():
        texts = {name: text.replace(old, new) for name, text in texts.items()}
    paths = write_files(folder.resolve(), texts, force=force)
    if output is Format.JSON:
        terminal.print_json({"files": [str(path) for path in paths]})
    else:
        print(_STEPS.format(count=len(paths), folder=printable(shlex.quote(str(folder.resolve())))))
    for place in (Path(command[0]), Path(sys.executable).resolve()):
        if any(place.is_relative_to(hidden) for hidden in _HIDDEN_BY_THE_SANDBOX):
            print(
                f"fleetctl: the units' sandbox hides {place}; install fleetctl with the "
                "system's Python in /opt/fleetctl, and run this again",
                file=sys.stderr,
            )
            break


def _own_command() -> list[str]:
    script = Path(sys.executable).with_name("fleetctl")
    return [str(script)] if script.exists() else [sys.executable, "-m", "fleetctl"]


def _unit_word(word: str) -> str:
    """Quote one word of a unit's command line."""
    word = word.replace("%", "%%")
    return json.dumps(word, ensure_ascii=False) if re.search(r"[\s\"'\\]", word) else word


def _checked(broker: str) -> str:
    try:
        check_url(broker, ("mqtt", "mqtts"))
    except ValueError as error:
        raise InputError(f"--broker: {error}") from None
    if "@" in broker:
        raise InputError("--broker: leave the login out; set mqtt.username and password_file")
    return broker
