"""Checks the config reader and the reference against the MoE blocks of Hugging Face transformers.

    pip install torch transformers==5.17.0
    cmake --build build --target reference_bridge
    python tests/reference/check_transformers.py build/tests/reference/libreference_bridge.so [MODEL_TYPE...]

Each family is built small and random, once with its defaults and once with other values for its keys. Every layer is
compared, with the config both as written here and as transformers saves it.
"""

import copy
import ctypes
import importlib
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Keys = dict[str, Any]

TOKENS, VOCABULARY, LAYERS, EXPERTS, HIDDEN, WIDTH = 96, 50, 6, 16, 64, 256
TOLERANCE = 1e-5  # transformers runs in fp32
NO_SUCH_LAYER, READER_ERROR = -1, -2

PLAIN = {"num_local_experts": EXPERTS, "num_experts_per_tok": 3, "intermediate_size": WIDTH}
QWEN = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH, "intermediate_size": 40}
DEEPSEEK = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH}
ERNIE = {"moe_num_experts": EXPERTS, "moe_k": 3, "moe_intermediate_size": WIDTH}
DBRX = {"moe_num_experts": EXPERTS, "moe_top_k": 3, "ffn_hidden_size": WIDTH}
QWEN_STEPS = {"decoder_sparse_step": 2, "mlp_only_layers": [3]}
QWEN_SHARED = {"shared_expert_intermediate_size": 40, "norm_topk_prob": False}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.75, "norm_topk_prob": False, "n_shared_experts": 2}
LISTED = {"mlp_layer_types": ["sparse", "dense"] * 3}
DENSE_FIRST = {"first_k_dense_replace": 2}
GRANITE_SHARED = {"shared_intermediate_size": 40}

# For each model_type: the keys that it needs, and the keys that make it differ from its defaults.
FAMILIES: dict[str, tuple[Keys, Keys]] = {
    "mixtral": (PLAIN, {"norm_topk_prob": False, "hidden_act": "gelu_pytorch_tanh"}),
    "minimax": (PLAIN, {}),
    "dbrx": (
        {"d_model": HIDDEN, "ffn_config": DBRX, "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4}},
        {"ffn_config": DBRX | {"moe_normalize_expert_weights": None}},
    ),
    "olmoe": (PLAIN, {"norm_topk_prob": True}),
    "flex_olmo": (PLAIN, {"norm_topk_prob": True}),
    "qwen2_moe": (QWEN, QWEN_STEPS | QWEN_SHARED | {"norm_topk_prob": True}),
    "qwen3_moe": (QWEN, QWEN_STEPS | {"norm_topk_prob": True}),
    "qwen3_next": (QWEN, QWEN_STEPS | QWEN_SHARED),
    "qwen3_5_moe": (QWEN, QWEN_SHARED),
    "qwen3_vl_moe": (QWEN, QWEN_STEPS | {"norm_topk_prob": False}),
    "qwen3_omni_moe_thinker": (QWEN, QWEN_STEPS | {"norm_topk_prob": False}),
    "qwen4_exp": (QWEN | {"layer_types": ["linear_attention"] * LAYERS}, QWEN_SHARED),
    "deepseek_v2": (DEEPSEEK, GROUPS | DENSE_FIRST | {"topk_method": "group_limited_greedy", "norm_topk_prob": True}),
    "deepseek_v3": (DEEPSEEK, GROUPS | DENSE_FIRST),
    "deepseek_v32": (DEEPSEEK, GROUPS | LISTED),
    "deepseek_v4": (DEEPSEEK, {"num_hash_layers": 1, "swiglu_limit": 3.0, "routed_scaling_factor": 2.5}),
    "kimi_k25": (DEEPSEEK, GROUPS | DENSE_FIRST | {"model_type": "kimi_k2"}),
    "kimi_linear": (
        {"num_experts": EXPERTS, "num_experts_per_token": 3, "moe_intermediate_size": WIDTH},
        DENSE_FIRST | {"moe_renormalize": False, "num_expert_group": 4, "topk_group": 2, "num_shared_experts": 2},
    ),
    "glm4_moe": (DEEPSEEK | {"head_dim": 128}, GROUPS | DENSE_FIRST),
    "glm4_moe_lite": (DEEPSEEK, GROUPS | LISTED),
    "glm4v_moe": (DEEPSEEK | {"head_dim": 128}, GROUPS | DENSE_FIRST),
    "glm_moe_dsa": (DEEPSEEK, GROUPS | DENSE_FIRST),
    "glm5_next": (DEEPSEEK, GROUPS | LISTED | {"swiglu_limit": 3.0}),
    "dots1": (DEEPSEEK | {"n_shared_experts": 1}, GROUPS | DENSE_FIRST | {"norm_topk_prob": True}),
    "exaone_moe": (QWEN, LISTED | {"n_group": 4, "topk_group": 2, "num_shared_experts": 2}),
    "mimo_v2_flash": (DEEPSEEK, GROUPS | LISTED | {"routed_scaling_factor": None}),
    "solar_open": (DEEPSEEK, GROUPS),
    "nemotron_h": (
        DEEPSEEK | {"hybrid_override_pattern": "ME*E-E"},
        GROUPS | {"moe_latent_size": 32, "mlp_hidden_act": "gelu"},
    ),
    "minimax_m2": (PLAIN, {"routed_scaling_factor": 2.0}),
    "minimax_m3_vl": (
        PLAIN,
        {"moe_layer_freq": [0, 1] * 3, "swiglu_alpha": 1.3, "swiglu_limit": 3.0, "shared_intermediate_size": 40},
    ),
    "step3p7": (
        {"moe_num_experts": EXPERTS, "moe_top_k": 3, "moe_intermediate_size": WIDTH},
        {
            "moe_layers_enum": "1,2,4,5",
            "moe_router_scaling_factor": 3.0,
            "share_expert_dim": 40,
            "swiglu_limits": [0, 0, 2.0, 0, 7.0, 7.0],
            "swiglu_limits_shared": [0, 0, 2.0, 0, 0, 16.0],
        },
    ),
    "gpt_oss": (PLAIN, {"swiglu_limit": 7.0}),
    "granitemoe": (PLAIN, {}),
    "granitemoeshared": (PLAIN, GRANITE_SHARED),
    "granitemoe_swa": (PLAIN, GRANITE_SHARED),
    "granitemoehybrid": (PLAIN, GRANITE_SHARED),
    "llama4": (PLAIN | {"num_experts_per_tok": 1}, {"interleave_moe_layer_step": 2, "num_experts_per_tok": 2}),
    "gemma4": (
        {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 3, "moe_intermediate_size": WIDTH},
        {},
    ),
    "phimoe": (PLAIN | {"num_experts_per_tok": 2}, {"router_jitter_noise": 0.2}),
    "ernie4_5_moe": (ERNIE, {"moe_norm_min": 0.9, "moe_layer_interval": 2, "moe_layer_end_index": 4}),
    "ernie4_5_vl_moe": (
        ERNIE | {"moe_intermediate_size": [WIDTH, 40], "head_dim": 128},
        LISTED | {"moe_num_shared_experts": 1},
    ),
}

TENSOR_NAMES = (
    *("input", "gate_up", "down", "gate_up_bias", "down_bias", "shared_gate_up", "shared_down", "shared_gate"),
    *("logits", "selection_bias", "expert_scales", "token_ids", "hash_table", "output"),
)
SIXTEEN_BIT = TENSOR_NAMES[:8]


def run_reference(bridge: ctypes.CDLL, config: Path, index: int, nth: int, tensors: dict[str, Tensor]) -> int:
    held = {name: (t.bfloat16() if name in SIXTEEN_BIT else t).contiguous() for name, t in tensors.items()}
    addresses = [held[name].data_ptr() if name in held else None for name in TENSOR_NAMES]
    struct = (ctypes.c_void_p * len(addresses))(*addresses)
    result: int = bridge.run_layer(bytes(config), index, nth, TOKENS if tensors else 0, VOCABULARY, struct)
    assert result != READER_ERROR
    return result


def rounded(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def randomise(module: nn.Module) -> None:
    """Gate and up values get a deviation of 8, which reaches every clamp."""
    module.to_empty(device="cpu").float().eval()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name.endswith("tid2eid"):
            tensor.data = torch.randint(EXPERTS, (VOCABULARY, tensor.shape[1]))
        else:
            routes = re.search(r"(gate|router|router\.proj|router\.layer)\.weight|correction_bias", name)
            tensor.data = rounded(torch.randn(tensor.shape) * (0.2 if routes else 1.0))


def find(state: dict[str, Tensor], *patterns: str) -> Tensor | None:
    """The tensors with these names, joined along their rows."""
    found = [tensor for pattern in patterns for name, tensor in state.items() if re.search(pattern + "$", name)]
    return torch.cat(found) if found else None


def moe_part(layer: nn.Module) -> nn.ModuleDict | None:
    """The modules of a decoder layer that make its MoE block."""
    children = dict(layer.named_children())
    if "experts" in children:  # Gemma 4
        return nn.ModuleDict({name: children[name] for name in ("router", "experts")})
    blocks = [child for child in children.values() if hasattr(child, "experts") or hasattr(child, "text_moe")]
    if not blocks:
        return None
    return nn.ModuleDict({"block": blocks[0]} | {name: children[name] for name in children.keys() & {"shared_mlp"}})


def run_block(part: nn.ModuleDict, tensors: dict[str, Tensor], for_images: bool) -> Tensor:
    """Runs transformers' code. Puts into `tensors` the logits and the experts' input, which are the caller's work."""
    x = tensors["input"]
    if "router" in part:
        part.router.proj.register_forward_hook(lambda _, __, logits: tensors.update(logits=logits))
        _, weights, ids = part.router(x)
        return part.experts(x, ids, weights)
    block = part.block
    routed = getattr(block, "vision_moe" if for_images else "text_moe", block)
    router = routed.gate if hasattr(routed, "gate") else routed.router
    linear = getattr(router, "layer", router)
    tensors["logits"] = nn.functional.linear(x, linear.weight, getattr(linear, "bias", None))
    if isinstance(getattr(block, "fc1_latent_proj", None), nn.Linear):
        tensors["input"] = rounded(block.fc1_latent_proj(x) / 8)
        _, weights, ids = router(x)
        return block.experts(tensors["input"], ids, weights)
    more = {"input_ids": tensors["token_ids"]} if hasattr(block, "is_hash") else {}
    if for_images:
        more = {"moe_mm_token_type_ids": torch.ones(1, TOKENS)}
    output = block(x[None].clone(), **more)
    output = (output[0] if isinstance(output, tuple) else output).reshape(x.shape)
    return output + part.shared_mlp(x) if "shared_mlp" in part else output


def layer_error(bridge: ctypes.CDLL, config: Path, index: int, part: nn.ModuleDict, for_images: bool) -> float:
    randomise(part)
    other_modality = "text_moe" if for_images else "vision_moe"
    state = {name: tensor for name, tensor in part.state_dict().items() if other_modality not in name}
    if "block.experts.mlp.w1" in state:  # DBRX keeps three [E x I, H] matrices
        gate, up, down = (state[f"block.experts.mlp.{name}"].view(EXPERTS, WIDTH, -1) for name in ("w1", "v1", "w2"))
        state |= {"experts.gate_up_proj": torch.cat([gate, up], dim=1), "experts.down_proj": down.mT}
    shared_down = find(state, r"shared_\w+\.(down_proj|output_linear)\.weight")
    shared_width = run_reference(bridge, config, index, for_images, {})
    assert shared_width != NO_SUCH_LAYER, f"the reader misses layer {index}"
    if shared_down is not None and shared_width == 0 and leaves_shared_expert_out(config, index):
        part.block.shared_experts.down_proj.weight.zero_()
    else:
        assert shared_width == (0 if shared_down is None else shared_down.shape[1])

    candidates = {
        "input": rounded(torch.randn(TOKENS, HIDDEN)),
        "gate_up": find(state, r"experts\.(gate_)?up_proj"),
        "down": find(state, r"experts\.down_proj"),
        "gate_up_bias": find(state, "gate_up_proj_bias"),
        "down_bias": find(state, "down_proj_bias"),
        "shared_gate_up": find(
            state, r"shared_\w+\.gate_proj\.weight", r"shared_\w+\.((gate_)?up_proj|input_linear)\.weight"
        ),
        "shared_down": shared_down,
        "shared_gate": find(state, r"shared_expert_gate\.weight"),
        "selection_bias": find(state, "e_score_correction_bias"),
        "expert_scales": find(state, "per_expert_scale"),
        "token_ids": torch.randint(VOCABULARY, (TOKENS,)),
        "hash_table": find(state, "tid2eid"),
    }
    tensors = {name: tensor for name, tensor in candidates.items() if tensor is not None}
    expected = run_block(part, tensors, for_images).double()
    tensors["output"] = torch.full_like(expected, torch.nan)
    run_reference(bridge, config, index, for_images, tensors)
    return ((tensors["output"] - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf).max().item()


def leaves_shared_expert_out(config: Path, index: int) -> bool:
    keys = json.loads(config.read_text())
    keys = keys.get("text_config", keys)
    limits = [(keys.get(name) or [0] * LAYERS)[index] for name in ("swiglu_limits", "swiglu_limits_shared")]
    return bool(keys.get("moe_latent_size")) or limits[0] != limits[1]


def decoder_layers(config: transformers.PreTrainedConfig) -> nn.ModuleList:
    """Without storage: only the MoE blocks get any."""
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    name = type(config).__name__.replace("Config", "Model").replace("OmniMoeText", "OmniMoeThinkerText")
    with torch.device("meta"):
        model = getattr(module, name)._from_config(config, experts_implementation="eager")
    return model.blocks if hasattr(model, "blocks") else model.layers


def model_errors(bridge: ctypes.CDLL, model_type: str, keys: Keys, folder: Path) -> list[float]:
    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = keys | {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    if "text_config" in config_class.sub_configs:
        keys = {"text_config": keys}
    written, saved = folder / "written.json", folder / "config.json"
    written.write_text(json.dumps(keys | {"model_type": model_type}))
    config = config_class(**copy.deepcopy(keys))
    config.save_pretrained(folder)
    layers = decoder_layers(config.get_text_config())

    errors = []
    assert len(layers) == LAYERS
    for path in (written, saved):
        for index, layer in enumerate(layers):
            part = moe_part(layer)
            if part is None:
                assert run_reference(bridge, path, index, 0, {}) == NO_SUCH_LAYER, f"layer {index} is dense"
                continue
            errors.append(layer_error(bridge, path, index, part, for_images=False))
            if "block" in part and hasattr(part.block, "vision_moe"):
                errors.append(layer_error(bridge, path, index, part, for_images=True))
    return errors


def main() -> int:
    bridge = ctypes.CDLL(str(Path(sys.argv[1]).resolve()))
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    worst = 0.0
    for model_type in sys.argv[2:] or FAMILIES:
        needed, changed = FAMILIES[model_type]
        with tempfile.TemporaryDirectory() as folder:
            errors = [
                error
                for keys in (needed, needed | changed)
                for error in model_errors(bridge, model_type, keys, Path(folder))
            ]
        print(f"{model_type:24} {len(errors):3} layers, largest row error {max(errors):.1e}")
        worst = max(worst, *errors)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
