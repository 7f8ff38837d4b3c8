"""Times a transformers model with moejit's experts and with transformers' own.

    python bench/models.py [--layers 4] [--decode 1 8 64] [--prefill 512 4096] [--json]

The model is Qwen3.5-35B-A3B's text model in bf16, at its real widths, with random weights and fewer layers. A step is
one forward call, timed on the host until the GPU is done. "graph" is the same step replayed from a CUDA graph, which
leaves out Python. `generate` decodes with batched_mm where grouped_mm was asked for, so decode times that too.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import moejit.transformers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, StaticCache

CONTEXT = 64
QWEN_3_5_35B = {
    "hidden_size": 2048,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248320,
}

Step = Callable[[], object]


def make_model(layers: int) -> PreTrainedModel:
    config = AutoConfig.for_model("qwen3_5_moe_text", **QWEN_3_5_35B, num_hidden_layers=layers)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_tokens(model: PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device="cuda")


def prefill_step(model: PreTrainedModel, size: int, calls: int) -> Step:
    tokens = random_tokens(model, 1, size)
    return lambda: model(tokens, use_cache=False, logits_to_keep=1)


def decode_step(model: PreTrainedModel, size: int, calls: int) -> Step:
    cache = StaticCache(model.config, max_cache_len=CONTEXT + calls)
    model(random_tokens(model, size, CONTEXT), past_key_values=cache, logits_to_keep=1)
    tokens = random_tokens(model, size, 1)
    return lambda: model(tokens, past_key_values=cache)


def under(model: PreTrainedModel, implementation: str, step: Step) -> Step:
    def switched() -> object:
        model.config._experts_implementation = implementation  # set_experts_implementation would walk the model.
        return step()

    return switched


def captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def median_ms(steps: dict[str, Step], repeats: int) -> dict[str, float]:
    """The steps take turns, so that a drifting clock or a busy host harms them alike. Two rounds warm up."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + repeats):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: round(statistics.median(values[2:]), 3) for name, values in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--decode", type=int, nargs="*", default=[1, 8, 64], metavar="BATCH")
    parser.add_argument("--prefill", type=int, nargs="*", default=[512, 4096], metavar="TOKENS")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    options = parser.parse_args()
    moejit.configure(max_tokens=max([*options.prefill, *options.decode], default=1))
    torch.manual_seed(0)
    model = make_model(options.layers)

    def report(phase: str, tokens: int, times: dict[str, float]) -> None:
        if options.json:
            print(json.dumps({"phase": phase, "tokens": tokens, "ms": times}))
        else:
            columns = (f"{name} {ms:8.3f} ms ({ms / times['moejit']:.2f}x)" for name, ms in times.items())
            print(f"{phase:13}{tokens:6} tokens", *columns, sep="  ")

    phases = [("decode", decode_step, batch, ["batched_mm"]) for batch in options.decode]
    phases += [("prefill", prefill_step, length, []) for length in options.prefill]
    for phase, make_step, tokens, others in phases:
        names = ["moejit", "grouped_mm", *others]
        model.set_experts_implementation("grouped_mm")
        step = make_step(model, tokens, len(names) * (2 * options.repeats + 5))
        steps = {name: under(model, name, step) for name in names}
        report(phase, tokens, median_ms(steps, options.repeats))
        if phase == "decode":
            graphs = {name: captured(step) for name, step in steps.items()}
            report("decode, graph", tokens, median_ms(graphs, options.repeats))


if __name__ == "__main__":
    main()
