"""What the user says about how a file is written."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

DateOrder = Literal["dmy", "mdy"]


@dataclass(frozen=True)
class Layout:
    """It comes from a [[files]] table of the configuration, or from a command's options."""

    encoding: str = ""
    date_order: DateOrder | None = None
    # The meaning of some headings; an empty one leaves its column out. A heading such as
    # 'GPU {device}' stands for many, each of which makes a record of its own.
    columns: Mapping[str, str] = field(default_factory=dict)
    from_options: bool = False

    def how_to_set(self, key: str, value: str) -> str:
        """Return the words that tell the user to set `encoding` or `date_order`."""
        if self.from_options:
            return f"pass --{key.replace('_', '-')} {value}"
        return f'set {key} = "{value}" for it under [[files]]'

    def how_to_map(self, heading: str, meaning: str) -> str:
        """Return the words that tell the user to give a column a meaning."""
        if self.from_options:
            return f"pass --column {shlex.quote(f'{heading}={meaning}')}"
        pair = f'{json.dumps(heading, ensure_ascii=False)} = "{meaning}"'
        return f"set columns = {{ {pair} }} for it under [[files]]"


PLAIN = Layout()
