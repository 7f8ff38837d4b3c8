"""The vLLM plugin. vLLM calls `register` in each of its processes, and MOEJIT_VLLM=1 switches it on."""

import importlib.metadata
import os

# Another release may give its MoE layers options that the plugin would not know to honour or refuse.
VLLM_RELEASE = "0.36"


def register() -> None:
    value = os.environ.get("MOEJIT_VLLM", "")
    if value.lower() in ("", "0", "off", "false", "no"):
        return
    if value.lower() not in ("1", "on", "true", "yes"):
        raise ValueError(f"MOEJIT_VLLM is '{value}'; use 0 or 1")
    version = importlib.metadata.version("vllm")
    if not version.startswith(VLLM_RELEASE + "."):
        raise RuntimeError(
            f"vLLM is {version}, but the plugin is for {VLLM_RELEASE}; install that, or unset MOEJIT_VLLM"
        )
    importlib.import_module("moejit.vllm_plugin.method")  # Once, however often vLLM asks.
