"""The package as it is installed. tests/package/check_pip does the installing itself."""

import json
import os
import subprocess
import sys

import _moejit
import pytest


def run_command(*arguments, **environment):
    launcher = "import _moejit, sys; assert 'torch' not in sys.modules; _moejit.main()"
    command = [sys.executable, "-c", launcher, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.skipif(not _moejit.nvrtc_folders(), reason="this PyTorch did not bring NVRTC")
def test_the_command_compiles_with_the_nvrtc_of_pip(tmp_path):
    flags = ("--op", "sum", "--top-k", "2", "--hidden", "64", "--arch", "sm_90a", "--cache", tmp_path, "--json")
    result = run_command("build", *flags, LD_DEBUG="libs", LD_LIBRARY_PATH="", MOEJIT_NVRTC="", MOEJIT_CACHE_PATH="")
    assert json.loads(result.stdout)["compiled"] > 0
    assert any(f"calling init: {folder}/libnvrtc.so" in result.stderr for folder in _moejit.nvrtc_folders())


def test_the_command_fails_as_the_program_does():
    result = run_command("describe", "no-such-model")
    assert result.returncode != 0
    assert "no-such-model" in result.stderr
