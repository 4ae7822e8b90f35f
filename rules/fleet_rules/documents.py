"""Reading YAML that people wrote, with a file and a line in every error."""

from collections.abc import Hashable
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fleet_core.errors import InputError
from fleet_core.settings import explain, first_fault

ModelT = TypeVar("ModelT", bound=BaseModel)

MAX_VALUES = 100_000  # keys included, and with each alias written out
MAX_DEPTH = 50

_CHARACTERS_A_VALUE = 100  # a longer text counts as several
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
# These may have nothing after them, as when every item is commented out.
_LISTS = ("rules", "inhibit", "disable", "match", "ignore", "labels", "hosts", "series", "alerts")


class LocatedMapping(dict[str, Any]):
    """A YAML mapping that knows where it and its keys are."""

    line: int = 1
    lines: dict[str, int]


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, so that rack 012 is not 10 and site `no` is not false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0] in _KEPT_TAGS]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._values = self._depth = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Read a value within the limits. A few lines of aliases can stand for billions."""
        event, before = self.peek_event(), self._values  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        if self._depth == MAX_DEPTH:
            raise InputError(f"line {line}: it is nested over {MAX_DEPTH} levels deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1 + len(getattr(event, "value", "")) // _CHARACTERS_A_VALUE
            self._sizes[node] = self._values - before
        elif node in self._sizes:
            self._values += self._sizes[node]
        else:
            raise InputError(f"line {line}: *{event.anchor} is used inside what it stands for")
        if self._values > MAX_VALUES:
            raise InputError(
                f"line {line}: over {MAX_VALUES:,} keys and values, counting each use of an alias; "
                "use patterns such as r1* in place of long lists"
            )
        return node


def _entry(loader: _Loader, node: yaml.MappingNode) -> LocatedMapping:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key.value, Hashable) and key.value in lines:
            raise yaml.MarkedYAMLError(
                problem=f"{key.value} is set twice", problem_mark=key.start_mark
            )
        lines[str(key.value)] = key.start_mark.line + 1
    pairs = loader.construct_mapping(node, deep=True).items()
    entry = LocatedMapping(
        {str(k): value for k, value in pairs if value is not None or k not in _LISTS}
    )
    entry.line, entry.lines = node.start_mark.line + 1, lines
    return entry


_Loader.add_constructor("tag:yaml.org,2002:map", _entry)


def parse(source: str, place: str, example: str) -> LocatedMapping:
    """Return the one mapping in a YAML text. `example` is the key that it should start with."""
    source = source.replace("\N{NO-BREAK SPACE}", " ")  # from an example copied off a web page
    try:
        documents = [each for each in yaml.load_all(source, _Loader) if each is not None]
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f" line {mark.line + 1}:" if mark else ""
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "there is a tab; use spaces"
        elif "alias" in (error.context or "") + problem:
            problem += "; put a pattern that starts with * in quotes"
        raise InputError(f"{place}:{line} not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{place}: not valid YAML: {str(error).splitlines()[0]}") from None
    except (LookupError, AttributeError, TypeError, OverflowError):  # PyYAML lets these through
        raise InputError(f"{place}: not valid YAML: remove a !!tag or a \\U escape") from None
    if len(documents) > 1:
        raise InputError(f"{place}: it holds several YAML documents; remove the --- between them")
    if not documents or not isinstance(documents[0], LocatedMapping):
        raise InputError(f"{place}: the file should start with `{example}:` and a list under it")
    return documents[0]


def validate(model: type[ModelT], entry: LocatedMapping, place: str, what: str = "") -> ModelT:
    """Return a mapping as a model, or raise InputError with the line of the key at fault."""
    try:
        return model.model_validate(entry)
    except ValidationError as error:
        line = _line(entry, first_fault(error)["loc"])
        raise InputError(f"{place}: line {line}: {what}{explain(error, model)}") from None


def _line(entry: LocatedMapping, steps: tuple[int | str, ...]) -> int:
    line = entry.line
    value: Any = entry
    for step in steps:
        if isinstance(value, LocatedMapping):
            line, value = value.lines.get(str(step), value.line), value.get(str(step))
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
            line = value.line if isinstance(value, LocatedMapping) else line
    return line
