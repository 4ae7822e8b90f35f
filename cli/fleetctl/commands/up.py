"""`fleetctl up`."""

import asyncio
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from fleet_agent.daemon import run_agent
from fleet_agent.host import sample_once
from fleet_agent.settings import AgentSettings, load_settings
from fleet_collector.daemon import run_collector
from fleet_collector.settings import AGENT_KEYS, CollectorSettings, load_collector_settings
from fleet_core import logs, service, settings
from fleet_core.text import plural, printable
from fleet_core.transport import LocalBus

app = typer.Typer()


@app.command()
def up(
    config: Annotated[
        Path | None,
        typer.Option(
            "--config", "-c", metavar="FILE", help="Settings of the collector, the agent or both."
        ),
    ] = None,
    agent_config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The agent's settings, if they have a file of their own."
        ),
    ] = None,
) -> None:
    """Run an agent and a collector for this host, with no broker or database server."""
    collector = load_collector_settings(config).model_copy(update={"influxdb": None})
    values = settings.read_toml(config) if config else {}
    own = {key: value for key, value in values.items() if key in AGENT_KEYS}
    agent = (
        settings.load(AgentSettings, config, own)
        if own and not agent_config
        else load_settings(agent_config)
    )
    # A spool of its own, or it would take the backlog of an agent that reports elsewhere.
    agent = agent.model_copy(update={"state_dir": collector.state_dir / "agent"})
    logs.configure(collector.log.level, collector.log.format)

    sample = asyncio.run(sample_once(agent, seconds=0))
    if not sample.devices and not sample.workloads and not agent.engines:
        causes = "".join(f"\n  {printable(text)}" for text in sample.problems.values())
        sys.exit(
            f"fleetctl: found no accelerator and no serving engine on this host.{causes}\n"
            "To see what fleetctl does, on a simulated fleet, run: fleetctl demo"
        )
    option = f" --config {shlex.quote(str(config))}" if config else ""
    page = "" if collector.listen == "off" else f", or open http://{collector.listen}/"
    print(
        f"Watching {plural(len(sample.devices), 'device')} and "
        f"{plural(len(sample.workloads), 'workload')}. Run `fleetctl report{option}`{page}",
        file=sys.stderr,
    )
    service.run_until_stopped(_run_both(agent, collector))


async def _run_both(agent: AgentSettings, collector: CollectorSettings) -> None:
    bus = LocalBus()
    collecting = asyncio.create_task(run_collector(collector, bus.link()))
    tasks = [collecting]
    try:
        while not bus.subscribers and not collecting.done():
            await asyncio.wait(tasks, timeout=0.01)
        if not collecting.done():
            tasks.insert(0, asyncio.create_task(run_agent(agent, bus.link())))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        # The agent goes first, so that its last sample is booked.
        for task in tasks:
            task.cancel()
            await asyncio.wait([task])
        for task in tasks:
            if not task.cancelled():
                task.result()
