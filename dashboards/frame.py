"""What every dashboard has around its panels: variables, links and alert annotations."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.dashboard import (
    AnnotationQuery,
    Dashboard,
    DashboardLink,
    DatasourceVariable,
    QueryVariable,
    TextBoxVariable,
)
from grafana_foundation_sdk.models import dashboard as models

from dashboards.panels import DATASOURCE, Panel, Target
from dashboards.queries import SHARED_VARIABLES, Source, matches

_TAG = "fleetctl"

# The collector marks each hour that it writes to `cost_hourly`. A mark more than 25 hours before
# the end of the range means that the range is long and that there is history to fill it. Without
# one the variable is empty, and panels read `cost`, which is at most a minute behind.
_ROLLUP = (
    'SELECT first("suffix") FROM "rollup" WHERE time >= ${__from}ms AND time < ${__to}ms - 25h'
)


def dashboard(
    uid: str,
    title: str,
    description: str,
    panels: Sequence[Panel],
    *,
    since: str = "24h",
    variable: QueryVariable | None = None,
) -> models.Dashboard:
    """Return a dashboard. Panels fill rows of 24 columns from the left."""
    others = DashboardLink("Fleet").type(models.DashboardLinkType.DASHBOARDS).tags([_TAG])
    builder = (
        Dashboard(title)
        .uid(uid)
        .description(description)
        .tags([_TAG])
        .time(f"now-{since}", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .annotations([_alerts("firing", "red"), _alerts("resolved", "green")])
        .with_variable(_datasource())
        .with_variable(_database())
    )
    for position, tag in enumerate(SHARED_VARIABLES):
        builder.with_variable(choice(tag, '"cost"', SHARED_VARIABLES[:position]))
    if variable:
        builder.with_variable(variable)
    builder.with_variable(_queried("rollup", _ROLLUP).hide(models.VariableHide.HIDE_VARIABLE))
    for panel in panels:
        builder.with_panel(panel)
    return _finish(builder.build())


def _finish(result: models.Dashboard) -> models.Dashboard:
    """Set what the SDK's builders cannot."""
    for number, built in enumerate(result.panels or (), 1):
        built.id_val = number
    for each in result.templating.list_val or ():
        # A link must not carry one range's choice of measurement into another.
        each.skip_url_sync = each.name == "rollup"
    # By default the SDK tucks both away in a menu.
    for link in result.links or ():
        link.placement = None  # type: ignore[assignment]
    for annotation in result.annotations.list_val or ():
        annotation.placement = None  # type: ignore[assignment]
    return result


def choice(tag: str, measurement: str, narrowed_by: Sequence[str]) -> QueryVariable:
    """Return a variable that offers a tag's values."""
    # Without a time condition, InfluxDB 3 looks back one day.
    conditions = " AND ".join([*map(matches, narrowed_by), "$timeFilter"])
    query = f'SHOW TAG VALUES FROM {measurement} WITH KEY = "{tag}" WHERE {conditions}'
    variable = _queried(tag, query).label(tag.title()).sort(models.VariableSort.ALPHABETICAL_ASC)
    everything = models.VariableOption(text="All", value="$__all")
    return variable.multi(True).include_all(True).all_value(".*").current(everything)


def host_choice(devices: Source) -> QueryVariable:
    """Return a variable that offers the hosts with raw samples.

    InfluxDB 2 and 3 show the tag values of the default policy only, so this selects them. They
    give a tag only beside a field, which Grafana would offer too, were it not for the pattern.
    """
    inner = devices.select(['count("ok") * 0 - 1 AS "filler"'], ['"host"'])
    variable = _queried("host", f'SELECT "host", "filler" FROM ({inner})').regex("/^(?!-1$).+/")
    return variable.label("Host").sort(models.VariableSort.ALPHABETICAL_ASC)


def _database() -> TextBoxVariable:
    name = models.VariableOption(text="fleet", value="fleet")
    return TextBoxVariable("database").label("Database").default_value("fleet").current(name)


def _queried(name: str, query: str) -> QueryVariable:
    return (
        QueryVariable(name)
        .datasource(DATASOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def _datasource() -> DatasourceVariable:
    provisioned = models.VariableOption(text="fleetctl", value="fleet-influxdb")
    return DatasourceVariable("datasource").label("InfluxDB").type("influxdb").current(provisioned)


def _alerts(state: str, colour: str) -> AnnotationQuery:
    # An alert that names no team, such as a rack's, shows whichever team is chosen.
    scope = "".join(
        f'"{tag}" =~ /^(${{{tag}:regex}}|unassigned|)$/ AND ' for tag in SHARED_VARIABLES
    )
    # One column only: Grafana drops a row in which any is null.
    query = (
        f"""SELECT "text" FROM "alert" WHERE "state" = '{state}' AND {scope}$timeFilter """
        "ORDER BY time DESC LIMIT 200"
    )
    return (
        AnnotationQuery()
        .name(f"Alerts {state}")
        .datasource(DATASOURCE)
        .enable(state == "firing")
        .icon_color(colour)
        .target(Target(query, refId="Anno", fromAnnotations=True, textColumn="text"))
    )
