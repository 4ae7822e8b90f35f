"""A real pipeline on a clock that the test moves, with a receiver whose queue is read in place."""

from contextlib import closing

import msgspec

from fleet_collector.alerting.queries import alert_history, current_alerts
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.app.rule_cases import CaseHost
from fleet_collector.app.rule_tests import START
from fleet_collector.ledger.alerts import store
from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.settings import load_collector_settings
from fleet_core import topics
from fleet_core.database import connect
from fleet_core.messages import VERSION, Presence, encode
from fleet_core.units import parse_duration

AT_ONCE = "group_wait: 0s\ngroup_interval: 0s\n"
PRICES = "accelerator,price,per\nH100-SXM,4,device-hour\n"


def write_config(folder, rules=None, extra="", **tables):
    """Write a collector.toml, with its rules and tables, and return its path."""
    lines = ['state_dir = "state"', 'listen = "off"']
    files = {f"{name}.csv": text for name, text in ({"prices": PRICES} | tables).items()}
    for name, text in (files | ({"rules.yaml": rules} if rules else {})).items():
        (folder / name).write_text(text)
        lines.append(f'{name.partition(".")[0]} = "{name}"')
    (folder / "collector.toml").write_text("\n".join([*lines, extra, ""]))
    return folder / "collector.toml"


class Agent:
    """A host. `values` are those of a rule test's series, and `edit` may change each sample."""

    def __init__(self, name, *, edit=None, **given):
        labels = {key: given.pop(key) for key in list(given) if key in CaseHost.model_fields}
        self.host = CaseHost(host=name, **labels)
        self.origin = topics.Origin(self.host.site, name)
        self.values, self.edit = {}, edit
        self.up, self.epoch, self.seq, self.skew = True, "one", 0, 0
        self.set(**given)

    def set(self, **values):
        self.values |= {k: float(v) if isinstance(v, int) else v for k, v in values.items()}

    def message(self, start, seconds):
        self.seq += 1
        sample = self.host.sample(self.values, self.seq, start + self.skew, seconds)
        sample.epoch = self.epoch
        if self.edit:
            self.edit(sample)
        return topics.topic(self.origin, topics.SAMPLES), encode(sample)

    def says(self, state):
        presence = Presence(v=VERSION, epoch=self.epoch, state=state)
        return topics.topic(self.origin, topics.PRESENCE), encode(presence)


class Collector:
    def __init__(self, folder, rules=None, *, interval=10, start=START, extra="", **tables):
        # Nothing is ever sent there, since delivery is not started.
        hook = '[[notify]]\ntype = "webhook"\nurl = "http://127.0.0.1:9"\n'
        self.config = write_config(folder, rules, hook + extra, **tables)
        self.settings = load_collector_settings(self.config)
        self.state_dir = self.settings.state_dir
        self.now, self.interval, self.agents = start, interval, []
        self.start()

    def start(self):
        self.pipeline = Pipeline(self.settings, lambda: self.now)
        self.pipeline.ledger.db.execute("PRAGMA synchronous = OFF")
        self.alerting = self.pipeline.alerting

    def crash(self, down="0s"):
        """Start again from what is on disk, as after SIGKILL."""
        self.alerting._db.close()
        self.pipeline.ledger.close()
        self.now += parse_duration(down)
        self.start()

    def add(self, name, **given):
        self.agents.append(Agent(name, **given))
        return self.agents[-1]

    def send(self, *messages):
        for message in messages:
            self.pipeline.receive(*message)
        self.pipeline.commit()
        assert not self.pipeline.ledger_error
        assert not self.alerting.counters.get("rule_errors")

    def run(self, duration):
        for _ in range(round(parse_duration(duration) / self.interval)):
            due = [agent.message(self.now, self.interval) for agent in self.agents if agent.up]
            self.now += self.interval
            self.send(*due)

    def reload(self, rules):
        self.settings.rules.write_text(rules)
        self.pipeline.reload()

    def firing(self):
        return sorted((alert.rule, alert.subject) for alert in current_alerts(self.state_dir))

    def only(self):
        (alert,) = current_alerts(self.state_dir)
        return alert

    def history(self):
        return alert_history(self.state_dir, 0, 1e12)[::-1]

    def messages(self):
        with closing(connect(self.state_dir / store.FILE, read_only=True)) as db:
            rows = db.execute("SELECT message FROM notify_queue ORDER BY id").fetchall()
        return [msgspec.json.decode(body, type=Message) for (body,) in rows]

    def told(self):
        """Return each message as its state and its sorted subjects."""
        return [
            (message.alerts[0].state, *sorted(alert.subject for alert in message.alerts))
            for message in self.messages()
            if message.kind == "alerts"
        ]
