"""The three kinds of panel that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import stat as stat_panel
from grafana_foundation_sdk.builders import table as table_panel
from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.runtime import UnknownDataquery
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as models

from dashboards.queries import SHARED_VARIABLES, UNKNOWN, Figure, Source

DATASOURCE = common.DataSourceRef(type_val="influxdb", uid="${datasource}")

Panel = Builder[models.Panel]
PanelT = TypeVar("PanelT", stat_panel.Panel, table_panel.Panel, timeseries.Panel)
Limits = Sequence[tuple[float, str]]  # each value from which a colour applies

# Samples may be further apart than a chart's interval, without anything being missing.
_BRIDGED_MILLISECONDS = 600_000
_DASH = models.ValueMap(options={str(UNKNOWN): models.ValueMappingResult(text="-", color="text")})


class Target(Builder[Dataquery]):
    """A query. The SDK has no builder for InfluxDB's."""

    def __init__(self, query: str, **settings: object) -> None:
        self._settings = {"refId": "A", "rawQuery": True, "query": query, **settings}

    def build(self) -> Dataquery:
        """Return it as Grafana stores it."""
        return UnknownDataquery(self._settings)


def stat(
    source: Source, figure: Figure, description: str, *, width: int = 4, limits: Limits = ()
) -> Panel:
    """Return one number for the whole range."""
    return (
        _describe(stat_panel.Panel(), figure.title, description, source, width, 4)
        .with_target(Target(source.totals([figure]), resultFormat="time_series", alias="$col"))
        .unit(figure.unit)
        .mappings([_DASH])
        .thresholds(_thresholds(limits))
        .graph_mode(common.BigValueGraphMode.NONE)
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def chart(
    title: str,
    description: str,
    source: Source,
    *figures: Figure,
    by: Sequence[str] = (),
    bars: bool = False,
    width: int = 12,
    limits: Limits = (),
) -> Panel:
    """Return figures of one unit over time: as lines, or as stacked bars for amounts."""
    (unit,) = {figure.unit for figure in figures}
    alias = " ".join([*(f"$tag_{tag}" for tag in by), *(["$col"] * (len(figures) > 1 or not by))])
    panel = (
        _describe(timeseries.Panel(), title, description, source, width, 9)
        .unit(unit)
        .interval(source.interval)
        .max_data_points(180)
        .axis_soft_min(0)
        .span_nulls(_BRIDGED_MILLISECONDS)
        .color_scheme(FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
        .tooltip(options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI))
        .legend(
            options.VizLegendOptions()
            .show_legend(True)
            .display_mode(common.LegendDisplayMode.LIST)
            .placement(common.LegendPlacement.BOTTOM)
        )
    )
    for letter, figure in zip("ABCDEF", figures, strict=False):
        query = source.series(figure, by)
        panel.with_target(Target(query, refId=letter, resultFormat="time_series", alias=alias))
    if bars:
        panel.draw_style(common.GraphDrawStyle.BARS).fill_opacity(80)
        panel.bar_alignment(common.BarAlignment.AFTER)
        panel.stacking(options.StackingConfig().mode(common.StackingMode.NORMAL).group("A"))
    if limits:
        panel.thresholds(_thresholds(limits)).thresholds_style(
            options.GraphThresholdsStyleConfig().mode(common.GraphThresholdsStyleMode.DASHED)
        )
    return panel


def table(
    title: str,
    description: str,
    source: Source,
    *figures: Figure,
    by: Sequence[str],
    links: Mapping[str, str] = {},
    width: int = 24,
    ascending: bool = False,
) -> Panel:
    """Return a row for each group, sorted by the first figure.

    `links` gives, for a tag, the uid of the dashboard that a click on it opens.
    """
    # Grafana puts tags in no fixed order.
    order = {name: index for index, name in enumerate([*by, *(each.title for each in figures)])}
    arrange = {"excludeByName": {"Time": True}, "indexByName": order}
    sort = options.TableSortByFieldState().display_name(figures[0].title).desc(not ascending)
    panel = (
        _describe(table_panel.Panel(), title, description, source, width, 9)
        .with_target(Target(source.totals(figures, by), resultFormat="table"))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=arrange))
        .sort_by([sort])
    )
    for figure in figures:
        panel.override_by_name(figure.title, _properties(unit=figure.unit, mappings=[_DASH]))
    for tag in by:
        # As a string, a team named 007 keeps its zeros.
        link = {"links": [_drill_down(tag, links[tag])]} if tag in links else {}
        panel.override_by_name(tag, _properties(unit="string", **link))
    return panel


def _describe(
    panel: PanelT, title: str, description: str, source: Source, width: int, height: int
) -> PanelT:
    if ignored := [name for name in SHARED_VARIABLES if name not in source.filters]:
        description += f" Not filtered by {', '.join(ignored)}."
    panel.title(title).description(description).datasource(DATASOURCE)
    return panel.span(width).height(height).no_value("-")


def _thresholds(limits: Limits) -> ThresholdsConfig:
    steps = [models.Threshold(value, colour) for value, colour in [(None, "text"), *limits]]
    return ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def _properties(**values: Any) -> list[models.DynamicConfigValue]:
    return [models.DynamicConfigValue(id_val=key, value=value) for key, value in values.items()]


def _drill_down(tag: str, uid: str) -> dict[str, str]:
    names = ("datasource", "database", *SHARED_VARIABLES)
    kept = (f"${{{name}:queryparam}}" for name in names if name != tag)
    query = "&".join(["${__url_time_range}", *kept, f"var-{tag}=${{__value.raw:percentencode}}"])
    return {"title": f"Open this {tag}", "url": f"/d/{uid}?{query}"}
