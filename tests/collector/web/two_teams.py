"""A fleet that the team `search` shares with another, whose every name holds a mark."""

from fleet_collector.callers import ON_THIS_HOST
from fleet_collector.web.access_questions import CreateToken, answer_as
from fleet_collector.web.alert_questions import AddSilence, AskAlerts
from fleet_collector.web.saving_questions import ChangeSaving
from fleet_core.messages import Event, Meter
from tests.collector.closing.months import close, reprice
from tests.collector.jobs.support import card, slurm
from tests.support.books import HOUR, Books, Host, at, gpu, price_list, serving

START = at("2026-02-28T00:00")
STEP = 900


def two_teams(folder, mark, size):
    """Return Books of the 28 hours from START, with February closed and then repriced.

    `search` has the host `own` to itself, and shares the host `mixed` and its rack. The other team
    serves the same model on a cheaper chip, and has a `chat` of its own. Its other names hold
    `mark`, and its figures follow `size`.
    """
    team = f"{mark}team"
    books = Books(
        folder,
        now=START,
        prices=price_list("H100-SXM,8,device-hour", f"TPU-v6e,{size / 4},device-hour"),
        racks=f"rack,budget_watts\nr-own,1000\nr-mixed,1000\n{mark}rack,{100 * size}\n",
        budgets=f"team,monthly_budget\nsearch,10\n{team},{size}\n{mark}typo,5\n",
        sharing="accelerator,rule\neach,gpu-hours\n",
        hosts=f"host,team\nabsent,search\n{mark}absent,{team}\n",
    )
    own, mixed = Host("own", start=START, rack="r-own"), Host("mixed", start=START, rack="r-mixed")
    canary = Host(f"{mark}host", start=START, rack="r-mixed", team=team)
    silent = Host(f"{mark}silent", start=START, rack=f"{mark}rack", team=team)
    theirs = {"team": team, "labels": {f"{mark}label": f"{mark}value", "project": f"{mark}project"}}

    def served(name, devices, load, rate, **fields):
        tokens = round(devices * load * rate * STEP)
        return [serving(name, tokens, model="acme/house-1", input_tokens=4 * tokens, **fields)]

    def draw(watts):
        return (Meter(id="bmc", scope="host", watts=watts),)

    for step in range(28 * HOUR // STEP):
        books.now += STEP
        load, error = (0.5, 0.8)[step // 48 % 2], Event(books.now * 1000 - 1, "xid", "gpu0", 79)
        samples = [
            own.sample(
                STEP,
                [gpu(n, load, owner=0) for n in range(64)],
                served("chat", 64, load, 1000, team="search", labels={"project": "atlas"}),
                meters=draw(950),
            ),
            mixed.sample(
                STEP,
                [card(0, 0), card(1, 0, 1, size), card(2, size / 100, 1, size), gpu(3, 0)],
                [slurm(7, "notebook", team="search"), slurm(8, f"{mark}job", f"{mark}user", team)],
                meters=draw(800),
                events=(error,),
            ),
            canary.sample(
                STEP,
                [gpu(n, load, name="TPU v6e", owner=0) for n in range(4 * size)],
                served(f"{mark}canary", 4 * size, load, 700 + 50 * size, **theirs),
                meters=draw(100 + size),
            ),
        ]
        if step < 100:
            unpriced = [gpu(n, 0, name=f"{mark}chip", owner=0) for n in range(size)]
            namesake = [serving("chat", size, model=f"{mark}model", **theirs)]
            samples.append(silent.sample(STEP, unpriced, namesake, meters=draw(500)))
        books.send(*samples)
    books.pipeline.finish()
    books.pipeline.check_health(None, None)
    close(books, "2026-02")
    reprice(books, prices=price_list("H100-SXM,9,device-hour", f"TPU-v6e,{size},device-hour"))
    for change in (
        AddSilence(match={"team": [team]}, comment=f"{mark}comment", author=f"{mark}user"),
        AddSilence(match={"host": [f"{mark}host"]}),
        ChangeSaving(name=f"{mark}job", state="accepted", author=f"{mark}user"),
        CreateToken(name=f"{mark}token", teams=(team,)),
    ):
        ask(books, change)
    ids = {each.subject: each.id for each in ask(books, AskAlerts()).alerts}
    subjects = {"alert": "notebook", "rack_alert": "r-mixed", "their_alert": f"{mark}job"}
    books.alerts = {name: ids[subject] for name, subject in subjects.items()}
    return books


def ask(books, question, caller=ON_THIS_HOST):
    return answer_as(caller, question, books.settings, books.now)
