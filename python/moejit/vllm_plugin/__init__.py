"""The vLLM plugin. vLLM calls `register` in each of its processes, and MOEJIT_VLLM=1 switches it on."""

import importlib
import os


def register() -> None:
    value = os.environ.get("MOEJIT_VLLM", "")
    if value.lower() in ("1", "on", "true", "yes"):
        importlib.import_module("moejit.vllm_plugin.method")  # Once, however often vLLM asks.
    elif value.lower() not in ("", "0", "off", "false", "no"):
        raise ValueError(f"MOEJIT_VLLM is '{value}'; use 0 or 1")
