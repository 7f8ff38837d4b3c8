"""Runs a contender in a process of its own, which is replaced after a fault or a hang."""

import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

REFERENCE = "reference"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([f"{__package__}.runner"])  # PyTorch is imported once for all


class Failure(Exception):
    """Its text is the status of a cell."""


def _serve(name: str, connection: Connection) -> None:
    import torch

    from .runner import Contender, Reference

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Peers print, and standard output is the report's
    served = None
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            served = served or (Reference() if name == REFERENCE else Contender(name))
            connection.send(getattr(served, method)(*arguments))
        except Exception as error:  # noqa: BLE001 - whatever a peer raises belongs in its cell
            if not isinstance(error, ModuleNotFoundError):
                traceback.print_exc()
            connection.send(Failure(f"failed: {type(error).__name__}: {error}", torch.cuda.is_initialized()))


class Remote:
    """Requests and answers are separate steps, so that several processes can work at once."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.timeout = timeout
        self.process: multiprocessing.process.BaseProcess | None = None

    def request(self, method: str, *arguments: object) -> None:
        if self.process is None or not self.process.is_alive():
            self.connection, theirs = _context.Pipe()
            self.process = _context.Process(target=_serve, args=(self.name, theirs), daemon=True)
            self.process.start()
            theirs.close()
        self.connection.send((method, arguments))

    def answer(self) -> Any:
        if not self.connection.poll(self.timeout):
            self.stop()
            raise Failure(f"failed: no answer in {self.timeout:g} s")
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            raise Failure(f"failed: its process ended with status {self.stop()}") from None
        if isinstance(answer, Failure):
            status, used_gpu = answer.args
            if used_gpu:
                self.stop()  # A CUDA fault lasts as long as the process
            raise Failure(status)
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.request(method, *arguments)
        return self.answer()

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.join()
        return process.exitcode
