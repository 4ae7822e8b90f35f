"""Finding a model's shape."""

import csv
import json

import pytest

from fleet_core.errors import InputError
from fleet_cost.throughput.hugging_face import read_config, shape_of
from fleet_cost.throughput.models import served_precision, shipped_models
from tests.support.processes import shared

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.mark.parametrize(
    ("served", "name", "precision"),
    [
        ("meta-llama/Meta-Llama-3.1-70B-Instruct-FP8", "Llama-3.1-70B", "fp8"),
        ("meta-llama/Llama-2-7b-chat-hf", "Llama-2-7B", "bf16"),
        ("nvidia/Llama-3.3-70B-Instruct-NVFP4", "Llama-3.3-70B", "fp4"),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", "Llama-3.1-8B", "int4"),
        ("amd/Llama-3.1-405B-Instruct-FP8-KV", "Llama-3.1-405B", "fp8"),
        ("/models/Llama-3.2-3B-Instruct-Q4_K_M.gguf", "Llama-3.2-3B", "int4"),
        ("llama3.1:8b", "Llama-3.1-8B", "bf16"),
        ("llama-3-1-8b", "Llama-3.1-8B", "bf16"),
        ("/hub/models--Qwen--Qwen3-32B/snapshots/9216db5/", "Qwen3-32B", "bf16"),
        ("Qwen/Qwen2.5-72B-Instruct-GPTQ-Int8", "Qwen2.5-72B", "int8-weights"),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", "Qwen3-235B-A22B", "fp8"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "Mixtral-8x7B", "bf16"),
        ("deepseek-ai/DeepSeek-R1-0528", "DeepSeek-R1", "fp8"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "Qwen2.5-7B", "bf16"),
        ("google/gemma-3-27b-it", "Gemma-3-27B", "bf16"),
        ("openai/gpt-oss-120b", "gpt-oss-120b", "mxfp4"),
        ("moonshotai/Kimi-K2.6", "Kimi-K2.5", "int4"),
        ("zai-org/GLM-5.2-FP8", "GLM-5", "fp8"),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "DeepSeek-V3.2", "fp8"),
        # JetStream reports MaxText's names, with underscores for hyphens.
        ("llama2_70b", "Llama-2-70B", "bf16"),
        ("llama3.1_405b", "Llama-3.1-405B", "bf16"),
        ("llama4_17b_16e", "Llama-4-Scout", "bf16"),
        ("llama4_17b_128e", "Llama-4-Maverick", "bf16"),
        ("deepseek3_671b", "DeepSeek-V3", "fp8"),
        ("qwen3_480b_a35b", "Qwen3-Coder-480B-A35B", "bf16"),
        ("qwen3_0.6b", "Qwen3-0.6B", "bf16"),
        ("kimi_k2_1t", "Kimi-K2", "fp8"),
    ],
)
def test_a_served_name_resolves_by_itself(served, name, precision):
    shape = shipped_models().find(served)
    assert (shape.name, served_precision(served, shape).name) == (name, precision)


@pytest.mark.parametrize(
    "served", ["Llama-3.1-7B", "Qwen3-17B", "DeepSeek-R1-Qwen3-8B", "", "chat"]
)
def test_a_near_miss_is_unknown(served):
    assert shipped_models().find(served) is None


def test_no_two_shipped_models_share_a_name():
    for shape in shipped_models():
        for name in filter(None, (shape.name, *shape.aliases.split("|"))):
            assert shipped_models().find(name) is shape


@pytest.mark.parametrize(
    ("one", "other"), [("acme-v1", "acme-v2"), ("acme-s", "acme-m"), ("acme-chat", "acme-base")]
)
def test_unknown_models_with_different_names_are_different_models(one, other):
    assert shipped_models().identity(one) != shipped_models().identity(other)


def test_shapes_agree_with_an_independent_table():
    for row in csv.DictReader(shared("cost/models.csv").read_text().splitlines()):
        shape = shipped_models().find(row["model"])
        for field in ("params_b", "active_params_b", "layers", "kv_values_per_token", "experts"):
            assert getattr(shape, field) == float(row[field]), (shape.name, field)


def test_a_config_gives_the_published_size(tmp_path):
    quantized = LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": quantized}))
    shape = read_config(tmp_path)
    assert shape.params_b == pytest.approx(8.03, abs=0.005)
    assert (shape.kv_values_per_token, shape.precision) == (65536, "fp8")


def test_experts_and_latent_attention_are_counted():
    config = {
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "vocab_size": 129280,
    }
    shape = shape_of(config, "DeepSeek-V3")
    assert (round(shape.params_b), round(shape.active_params_b)) == (671, 37)
    assert (shape.kv_values_per_token, shape.kv_heads) == (61 * 576, 1)
    assert shape_of(config | {"index_topk": 2048}, "DeepSeek-V3.2").attended_tokens == 2048


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "line 1: not valid JSON"),
        ("[]", "expected a JSON object"),
        ("{}", "hidden_size is missing"),
        (json.dumps(LLAMA_8B | {"vocab_size": "big"}), "vocab_size must be"),
    ],
)
def test_a_bad_config_names_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=f"config.json: {message}"):
        read_config(tmp_path)


KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
ROUTED = {"n_shared_experts": 1, "num_experts_per_tok": 8}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
OSS = {
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "head_dim": 64,
}


def alternating(layers, kind="sliding_attention", every=2):
    return {"layer_types": ([kind] * (every - 1) + ["full_attention"]) * (layers // every)}


@pytest.mark.parametrize(
    ("name", "sizes", "more"),
    [
        ("Mistral-Nemo-12B", (5120, 14336, 40, 32, 8, 131072), {"head_dim": 128}),
        ("Mistral-Small-24B", (5120, 32768, 40, 32, 8, 131072), {"head_dim": 128}),
        ("GPT-J-6B", (4096, 16384, 28, 16, 16, 50400), {"model_type": "gptj"}),
        (
            "Llama-4-Scout",
            (5120, 8192, 48, 40, 8, 202048),
            {"model_type": "llama4_text", "num_local_experts": 16, "attention_chunk_size": 8192},
        ),
        (
            "Kimi-K2",
            (7168, 18432, 61, 64, 64, 163840),
            ROUTED
            | LATENT
            | {"n_routed_experts": 384, "moe_intermediate_size": 2048}
            | {"first_k_dense_replace": 1, "v_head_dim": 128},
        ),
        (
            "GLM-4.7",
            (5120, 12288, 92, 96, 8, 151552),
            ROUTED
            | {"n_routed_experts": 160, "moe_intermediate_size": 1536}
            | {"first_k_dense_replace": 3, "head_dim": 128},
        ),
        (
            "gpt-oss-20b",
            (2880, 2880, 24, 64, 8, 201088),
            OSS | alternating(24) | {"num_local_experts": 32},
        ),
        (
            "gpt-oss-120b",
            (2880, 2880, 36, 64, 8, 201088),
            OSS | alternating(36) | {"num_local_experts": 128},
        ),
        (
            "Gemma-4-31B",
            (5376, 21504, 60, 32, 16, 262144),
            alternating(60, every=6)
            | {"head_dim": 256, "sliding_window": 1024, "tie_word_embeddings": True}
            | {"global_head_dim": 512, "num_global_key_value_heads": 4},
        ),
        (
            "Qwen3.5-27B",
            (5120, 17408, 64, 24, 4, 248320),
            alternating(64, "linear_attention", 4)
            | {"head_dim": 256, "attn_output_gate": True}
            | {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
            | {"linear_num_value_heads": 48, "linear_value_head_dim": 128},
        ),
        (
            "DeepSeek-V4-Flash",
            (4096, 2048, 43, 64, 1, 129280),
            {"n_shared_experts": 1, "num_experts_per_tok": 6, "n_routed_experts": 256}
            | {"head_dim": 512, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8}
            | {"sliding_window": 128, "index_topk": 512}
            | {"compress_ratios": [0] * 3 + [4] * 21 + [128] * 20},
        ),
    ],
)
def test_a_shipped_shape_follows_from_the_layer_sizes_in_its_source(name, sizes, more):
    config = dict(zip((*KEYS.split(), "vocab_size"), sizes, strict=True)) | more
    computed, shipped = shape_of(config, name), shipped_models().find(name)
    for field in set(computed.__struct_fields__) - {"name", "precision", "aliases", "source"}:
        assert getattr(shipped, field) == pytest.approx(getattr(computed, field), rel=0.002)
