"""A model's shape from its Hugging Face `config.json`. Norms and biases are too small to count."""

import json
from pathlib import Path
from typing import Any

from fleet_core.decoding import read_text
from fleet_core.errors import InputError
from fleet_cost.throughput.models import ModelShape
from fleet_cost.throughput.precision import precision_in

# Older families, whose feed-forward block has two matrices instead of three.
_UNGATED = {
    "gpt2",
    "gptj",
    "gpt_neox",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "starcoder2",
    "phi",
}
# A sliding window below this many tokens holds too little cache to matter.
_SMALL_WINDOW = 1024


class _Config(dict[str, Any]):
    def number(self, *keys: str, default: int | None = None) -> int:
        for key in keys:
            if (value := self.get(key)) is None or value == 0:
                continue
            if type(value) is not int or not 0 < value < 10**9:
                raise InputError(f"{key} must be a positive whole number")
            return value
        if default is None:
            raise InputError(f"{keys[0]} is missing; is this a language model's config.json?")
        return default


def read_config(path: Path, name: str = "") -> ModelShape:
    """Return the shape in a `config.json`, or in the one inside a folder."""
    file = path / "config.json" if path.is_dir() else path
    text = read_text(file)
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}: line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{file}: a number is too long, or the nesting too deep") from None
    if not isinstance(values, dict):
        raise InputError(f"{file}: expected a JSON object, as in a Hugging Face config.json")
    default = file.absolute().parent.name if file.name == "config.json" else file.stem
    try:
        return shape_of(values, name or default)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def shape_of(values: dict[str, Any], name: str) -> ModelShape:
    """Return the shape that a configuration describes."""
    nested = values.get("text_config")
    config = _Config(values | nested if isinstance(nested, dict) else values)
    hidden = config.number("hidden_size", "n_embd", "d_model")
    layers = config.number("num_hidden_layers", "n_layer", "num_layers")
    attention, kv_per_layer = _attention(config, hidden)
    experts = config.number("num_local_experts", "n_routed_experts", "num_experts", default=1)
    chosen = min(
        config.number("num_experts_per_tok", "experts_per_token", "top_k_experts", default=1),
        experts,
    )
    always, per_expert = _feed_forward(config, hidden, layers, experts)
    tied = config.get("tie_word_embeddings", config.get("model_type") == "gpt2")
    always += layers * attention + config.number("vocab_size") * hidden * (1 if tied else 2)
    return ModelShape(
        name=name,
        params_b=(always + experts * per_expert) / 1e9,
        active_params_b=(always + chosen * per_expert) / 1e9,
        layers=layers,
        kv_values_per_token=kv_per_layer * _caching_layers(config, layers),
        experts=experts,
        active_experts=chosen,
        precision=_precision(config),
        source="config.json",
    )


def _attention(config: _Config, hidden: int) -> tuple[int, int]:
    """Return one layer's weights, and the values that it caches for a token."""
    heads = config.number("num_attention_heads", "n_head")
    if latent := config.number("kv_lora_rank", default=0):
        rope, rest = config.number("qk_rope_head_dim"), config.number("qk_nope_head_dim")
        value, rank = config.number("v_head_dim"), config.number("q_lora_rank", default=0)
        queries = heads * (rope + rest)
        weights = rank * (hidden + queries) if rank else hidden * queries
        weights += hidden * (latent + rope) + latent * heads * (rest + value)
        return weights + heads * value * hidden, latent + rope
    size = config.number("head_dim", default=hidden // heads)
    kv_heads = config.number("num_key_value_heads", "num_kv_heads", default=heads)
    return 2 * hidden * size * (heads + kv_heads), 2 * kv_heads * size


def _feed_forward(config: _Config, hidden: int, layers: int, experts: int) -> tuple[int, int]:
    """Return, over all layers, the weights that every token uses and those of one expert."""
    per_width = hidden * (2 if str(config.get("model_type")) in _UNGATED else 3)
    width = config.number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    if experts == 1:
        return layers * width * per_width, 0
    expert = config.number("moe_intermediate_size", default=width)
    step = config.number("interleave_moe_layer_step", "decoder_sparse_step", default=1)
    routed = max(layers - config.number("first_k_dense_replace", default=0), 0) // step
    llama4 = str(config.get("model_type")).startswith("llama4")
    shared = expert * config.number("n_shared_experts", default=int(llama4))
    shared = config.number("shared_expert_intermediate_size", default=shared)
    if config.get("enable_moe_block"):  # Gemma 4 keeps its dense block beside the experts
        shared = width
    dense = (layers - routed) * config.number("intermediate_size_mlp", default=width)
    return (dense + routed * shared) * per_width, routed * expert * per_width


def _caching_layers(config: _Config, layers: int) -> int:
    if not isinstance(kinds := config.get("layer_types"), list):
        return max(layers // config.number("full_attention_interval", default=1), 1)
    free = ["linear_attention", "mamba"]
    if config.number("sliding_window", default=_SMALL_WINDOW) < _SMALL_WINDOW:
        free.append("sliding_attention")
    return max(sum(kind not in free for kind in kinds), 1)


def _precision(config: _Config) -> str:
    scheme = config.get("quantization_config")
    if not isinstance(scheme, dict):
        return "bf16"
    if scheme.get("bits") == 8:
        return "int8-weights"
    stated = precision_in(f"{scheme.get('quant_method')} {scheme.get('quant_algo')}")
    return stated.name if stated else "bf16"
