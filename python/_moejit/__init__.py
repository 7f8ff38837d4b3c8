"""The compiled parts of moejit, and its command. They are apart from `moejit` so that the command starts without torch."""

import ctypes
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent


def nvrtc_folders() -> list[Path]:
    """Where pip has put NVRTC: under nvidia/cu13 for CUDA 13, and under nvidia/cuda_nvrtc for CUDA 12."""
    return [file.parent for entry in sys.path for file in sorted(Path(entry).glob("nvidia/*/lib/libnvrtc.so.*"))]


def preload_nvrtc() -> None:
    """The library asks the dynamic loader for NVRTC by name, and so finds one that is already loaded."""
    for folder in nvrtc_folders():
        for file in (*folder.glob("libnvrtc-builtins.so.*"), *folder.glob("libnvrtc.so.*")):
            ctypes.CDLL(str(file))


def main() -> None:
    folders = [os.environ.get("LD_LIBRARY_PATH"), *map(str, nvrtc_folders())]
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}
    os.execve(ROOT / "bin" / "moejit", ["moejit", *sys.argv[1:]], environment)
