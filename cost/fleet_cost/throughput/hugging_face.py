"""A model's shape from its Hugging Face `config.json`. Norms and biases are too small to count."""

import json
from pathlib import Path
from typing import Any, NamedTuple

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
_SLIDING, _LINEAR = ("sliding_attention", "chunked_attention"), ("linear_attention", "mamba")
# Families whose configuration may leave out that only one layer in so many keeps every token.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "llama4": 4}


class _Attention(NamedTuple):
    """One layer's attention."""

    weights: int
    cached: int  # values for a token, or for a request if it is linear
    kv_heads: int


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

    def part(self, key: str) -> "_Config":
        return _Config(value if isinstance(value := self.get(key), dict) else {})

    def listed(self, key: str) -> list[Any]:
        return value if isinstance(value := self.get(key), list) else []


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
    config = _Config(values | _Config(values).part("text_config"))
    hidden = config.number("hidden_size", "n_embd", "d_model")
    layers = config.number("num_hidden_layers", "n_layer", "num_layers")
    sliding, linear = _layer_kinds(config, layers)
    full = max(layers - sliding - linear, 0)
    near, state = _attention(config, hidden), _linear_attention(config, hidden)
    far = _attention(_Config(config | _global_heads(config)), hidden)
    window = config.number("sliding_window", "attention_chunk_size", default=0) if sliding else 0
    cached, attended = full * far.cached, config.number("index_topk", default=0)
    if sparse := config.part("sparse_attention_config"):
        attended = sparse.number("sparse_topk_blocks") * sparse.number("sparse_block_size")
    if ratios := [
        each for each in config.listed("compress_ratios") if type(each) is int and each > 0
    ]:
        # DeepSeek V4 keeps a window in every layer, and one entry for each few tokens before it.
        cached, attended = sum(far.cached // each for each in ratios), attended * min(ratios)
    experts = config.number("num_local_experts", "n_routed_experts", "num_experts", default=1)
    chosen = min(
        config.number(
            "num_experts_per_tok",
            "num_experts_per_token",
            "experts_per_token",
            "top_k_experts",
            default=1,
        ),
        experts,
    )
    always, per_expert = _feed_forward(config, hidden, layers, experts)
    tied = config.get("tie_word_embeddings", config.get("model_type") == "gpt2")
    always += full * far.weights + sliding * near.weights + linear * (state or near).weights
    always += config.number("vocab_size") * hidden * (1 if tied else 2)
    return ModelShape(
        name=name,
        params_b=(always + experts * per_expert) / 1e9,
        active_params_b=(always + chosen * per_expert) / 1e9,
        layers=layers,
        kv_values_per_token=cached if cached or sliding else far.cached,
        window_values_per_token=sliding * near.cached,
        window=window,
        state_values=linear * state.cached if state else 0,
        attended_tokens=attended,
        heads=config.number("num_attention_heads", "n_head"),
        kv_heads=far.kv_heads,
        experts=experts,
        active_experts=chosen,
        precision=_precision(config),
        source="config.json",
    )


def _global_heads(config: _Config) -> dict[str, Any]:
    """Return the sizes in which Gemma 4's full layers differ from its sliding ones."""
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {key: config[name] for key, name in names.items() if config.get(name)}


def _attention(config: _Config, hidden: int) -> _Attention:
    heads, rank = (
        config.number("num_attention_heads", "n_head"),
        config.number("q_lora_rank", default=0),
    )
    if latent := config.number("kv_lora_rank", default=0):
        rope, rest = config.number("qk_rope_head_dim"), config.number("qk_nope_head_dim")
        value, queries = config.number("v_head_dim"), heads * (rope + rest)
        weights = rank * (hidden + queries) if rank else hidden * queries
        weights += hidden * (latent + rope) + latent * heads * (rest + value)
        return _Attention(weights + heads * value * hidden, latent + rope, 1)
    size = config.number("head_dim", default=max(hidden // heads, 1))
    if out := config.number("o_lora_rank", default=0):  # one vector is both key and value
        weights = (rank + out) * heads * size + hidden * (rank + size)
        return _Attention(weights + config.number("o_groups", default=1) * out * hidden, size, 1)
    kv_heads = config.number("num_key_value_heads", "num_kv_heads", default=heads)
    queries = heads * (3 if config.get("attn_output_gate") else 2)
    return _Attention(hidden * size * (queries + 2 * kv_heads), 2 * kv_heads * size, kv_heads)


def _linear_attention(config: _Config, hidden: int) -> _Attention | None:
    """Return a gated delta layer, as Qwen 3.5 or Kimi states it."""
    if kimi := config.part("linear_attn_config"):
        heads, size = kimi.number("num_heads"), kimi.number("head_dim")
        return _Attention(5 * hidden * heads * size, heads * size * size, heads)
    if not (heads := config.number("linear_num_value_heads", default=0)):
        return None
    key, values = (
        config.number("linear_key_head_dim"),
        heads * config.number("linear_value_head_dim"),
    )
    keys = config.number("linear_num_key_heads") * key
    return _Attention(hidden * (2 * keys + 3 * values), key * values, heads)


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
    shared = expert * config.number("n_shared_experts", "num_shared_experts", default=int(llama4))
    shared = config.number("shared_expert_intermediate_size", default=shared)
    if config.get("enable_moe_block"):  # Gemma 4 keeps its dense block beside the experts
        shared = width
    dense = (layers - routed) * config.number(
        "intermediate_size_mlp", "dense_intermediate_size", default=width
    )
    narrowed = config.number("routed_expert_hidden_size", default=hidden)
    return (dense + routed * shared) * per_width, routed * expert * per_width * narrowed // hidden


def _layer_kinds(config: _Config, layers: int) -> tuple[int, int]:
    """Return how many layers have a sliding window, and how many have linear attention."""
    windowed = config.get("sliding_window") or config.get("attention_chunk_size")
    if kinds := config.listed("layer_types"):
        sliding = sum(kind in _SLIDING for kind in kinds) if windowed else 0
        return sliding, sum(kind in _LINEAR for kind in kinds)
    if windowed and config.get("compress_ratios"):
        return layers, 0
    if linear := config.part("linear_attn_config").listed("kda_layers"):
        return 0, len(linear)
    if windowed:
        usual = _FULL_EVERY.get(str(config.get("model_type")).removesuffix("_text"), 1)
        return layers - layers // config.number("sliding_window_pattern", default=usual), 0
    return 0, layers - layers // config.number("full_attention_interval", default=1)


def _precision(config: _Config) -> str:
    scheme = config.get("quantization_config")
    if not isinstance(scheme, dict):
        return "bf16"
    if scheme.get("bits") == 8:
        return "int8-weights"
    if config.get("expert_dtype") == "fp4":
        return "mxfp4"
    for group in _Config(scheme).part("config_groups").values():
        weights = _Config(group).part("weights") if isinstance(group, dict) else {}
        if weights.get("num_bits") == 4:
            return "fp4" if group.get("input_activations") else "int4"
    stated = precision_in(f"{scheme.get('quant_method')} {scheme.get('quant_algo')}")
    return stated.name if stated else "bf16"
