"""Models' shapes, and finding one from the name that it is served under."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from msgspec import Struct

from fleet_core.errors import InputError, suggest
from fleet_cost.throughput.precision import Precision, parse_precision, precision_in
from fleet_cost.throughput.shipped import read_shipped

# Words that tell variants of one shape apart: tuning, date, packaging and number format.
_NOISE = re.compile(
    r"instruct|instruction|chat|it|hf|base|thinking|preview|meta|nvidia|amd|mistralai|openai"
    r"|\d{4}|v[012]\.\d|v2|dynamic|static|block|kv|quantized|bnb|gguf|latest|turbo|terminus"
    r"|(nv|mx|b)?f(p|loat)?(4|8|16|32)|int[48]|[48]bit|awq|gptq|w\d+a\d+|q\d|k|m|s|0|99(\.9)?"
)


class ModelShape(Struct, frozen=True, kw_only=True, cache_hash=True):
    """What throughput and fit depend on. A model with no KV cache is taken to be compute-bound."""

    name: str
    params_b: float
    active_params_b: float
    layers: int
    kv_values_per_token: int  # in the layers that keep every token
    window_values_per_token: int = 0  # in those that keep only the last `window` tokens
    window: int = 0
    state_values: int = 0  # of linear attention: for each request, however long
    attended_tokens: int = 0  # the most that sparse attention reads; 0 is all
    heads: int = 32
    kv_heads: int = 8  # 1 for latent attention, whose cache cannot be divided by head
    experts: int = 1
    active_experts: int = 1
    precision: str = "bf16"  # as published
    aliases: str = ""  # separated by '|'
    source: str = ""

    @property
    def is_mixture(self) -> bool:
        """Whether each token is routed to some of the weights only."""
        return self.active_params_b < self.params_b

    @property
    def chosen_share(self) -> float:
        """The share of the routed weights that one token uses."""
        if self.active_experts < self.experts:
            return self.active_experts / self.experts
        return self.active_params_b / self.params_b

    @property
    def routed_params_b(self) -> float:
        """The weights that belong to routed experts."""
        if not self.is_mixture:
            return 0.0
        return min((self.params_b - self.active_params_b) / (1 - self.chosen_share), self.params_b)


def _last_part(served: str) -> str:
    path = re.sub(r"/snapshots/[^/]*$", "", served.strip().casefold().rstrip("/"))
    return re.split("/|--", path)[-1]


def model_key(served: str) -> str:
    """Return what names of one shape share: 'llama3.1-70b' for any build of Llama 3.1 70B."""
    name = re.sub(r"\.(?=[a-z])", "-", _last_part(served))
    name = re.sub(r"(llama|qwen)[-_ ]?(\d)[-_p](\d)(?=[-_: ])", r"\1\2.\3", name)
    words = [word for word in re.split(r"[-_:\s]+", name) if not _NOISE.fullmatch(word)]
    return re.sub(r"(?<=[a-z])-", "", "-".join(words)) or name


class Models:
    """Shapes by name. Later ones replace earlier ones."""

    def __init__(self, shapes: Iterable[ModelShape]) -> None:
        self._shapes = tuple(shapes)
        self._by_key = {
            model_key(name): shape
            for shape in self._shapes
            for name in (shape.name, *shape.aliases.split("|"))
            if name
        }

    def __iter__(self) -> Iterator[ModelShape]:
        return iter(self._shapes)

    def find(self, served: str) -> ModelShape | None:
        """Return the shape behind a served name. A near miss matches nothing."""
        return self._by_key.get(model_key(served))

    def identity(self, served: str) -> str:
        """Return a key that is equal for two names of one model, known or not."""
        # Of an unknown model's name nothing is dropped: 'acme-s' and 'acme-m' may differ in size.
        shape = self.find(served)
        return (shape.name if shape else _last_part(served)).casefold()

    def unknown(self, served: str) -> str:
        """Return the message for a name that is not listed."""
        hint = suggest(_last_part(served), [shape.name for shape in self])
        return f"unknown model {served!r}{hint}"


@cache
def shipped_models() -> Models:
    """Return the models that come with fleetctl."""
    return Models(read_shipped("models.csv", ModelShape))


def served_precision(served: str, shape: ModelShape) -> Precision:
    """Return the precision in a served name, else the one that the model was published in."""
    return precision_in(_last_part(served)) or parse_precision(shape.precision)


def require_model(models: Models, served: str) -> ModelShape:
    """Return a shape, or raise InputError with the nearest names."""
    if shape := models.find(served):
        return shape
    message = models.unknown(served)
    joint = "" if message.endswith("?") else "."
    raise InputError(
        f"{message}{joint} `fleetctl compare --list-models` lists them, "
        "or give the path of a Hugging Face config.json"
    )
