"""InfluxQL, in the subset that InfluxDB 1, 2 and 3 share."""

from collections.abc import Sequence
from dataclasses import dataclass

SHARED_VARIABLES = ("site", "team", "accelerator", "workload")

# InfluxQL divides by zero to get zero, and has no way to yield null. So a stat or a cell that is
# unknown is made to read this, which its panel shows as a dash.
UNKNOWN = -1

# Less than this is what is left when a correction cancels an entry.
_DUST = 0.001


def total(*fields: str) -> str:
    """Return the sum of some fields."""
    terms = " + ".join(f'sum("{field}")' for field in fields)
    return f"({terms})" if len(fields) > 1 else terms


def raw(measurement: str) -> str:
    """Return a measurement of raw samples. InfluxDB 3 ignores a policy without its database."""
    return f'"${{database}}"."raw"."{measurement}"'


def matches(tag: str) -> str:
    """Return the condition that applies a dashboard variable to the tag of the same name."""
    return f'"{tag}" =~ /^${{{tag}:regex}}$/'


@dataclass(frozen=True)
class Figure:
    """A named number: `value`, over `per` if it is a ratio, times `scale`.

    It is unknown where `per`, or else `known`, is zero.
    """

    title: str
    unit: str
    value: str
    per: str = ""
    known: str = ""
    scale: str = ""  # such as "/ 3600"

    @property
    def guard(self) -> str:
        """What is zero when the figure is unknown; empty if it never is."""
        return self.per or self.known

    @property
    def formula(self) -> str:
        """The figure, with no regard for whether it is known."""
        return " ".join(filter(None, (self.value, self.per and f"/ {self.per}", self.scale)))

    def column(self) -> str:
        """Return the figure as a column, which reads UNKNOWN where it is."""
        unknown = self.guard and f" + ({self.guard} / {self.guard} - {-UNKNOWN})"
        return f'{self.formula}{unknown} AS "{self.title}"'


@dataclass(frozen=True)
class Source:
    """A measurement, the variables that filter it, and the least interval worth plotting."""

    measurement: str
    filters: tuple[str, ...]
    interval: str
    when: str = "$timeFilter"

    def select(self, columns: Sequence[str], group_by: Sequence[str] = ()) -> str:
        """Return a statement. `group_by` holds quoted tags and intervals."""
        conditions = " AND ".join([*map(matches, self.filters), self.when])
        statement = f"SELECT {', '.join(columns)} FROM {self.measurement} WHERE {conditions}"
        return f"{statement} GROUP BY {', '.join(group_by)}" if group_by else statement

    def totals(self, figures: Sequence[Figure], by: Sequence[str] = ()) -> str:
        """Return the query for one row of figures for each group."""
        return self.select([figure.column() for figure in figures], [f'"{tag}"' for tag in by])

    def series(self, figure: Figure, by: Sequence[str] = ()) -> str:
        """Return the query for a figure over time, with a gap where it is unknown."""
        groups = ["time($__interval)", *(f'"{tag}"' for tag in by)]
        if not figure.guard:
            return f"{self.select([figure.column()], groups)} fill(null)"
        # The arithmetic is inside, since InfluxDB repeats a subquery for each outer aggregate.
        inner = self.select([f'{figure.formula} AS "figure"', f'{figure.guard} AS "guard"'], groups)
        return (
            f'SELECT sum("figure") AS "{figure.title}" FROM ({inner}) '
            f'WHERE "guard" > {_DUST} AND {self.when} GROUP BY {", ".join(groups)} fill(null)'
        )
