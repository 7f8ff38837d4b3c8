"""The command: chooses the rows, gives the contenders their turns, and writes the results."""

import argparse
import csv
import pkgutil
import queue
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from . import contenders
from .remote import REFERENCE, Failure, Remote
from .report import OURS, report
from .suite import Line, Row, layer_name, read_suite

TURNS = 7
RESULT_COLUMNS = ("contender", "version", "time_us", "error", "measured_distinct_experts", "config", "trials", "status")
CONTENDERS = sorted((module.name for module in pkgutil.iter_modules(contenders.__path__)), key=OURS.__ne__)


def measure(row: Row, reference: Remote, remotes: list[Remote]) -> list[Line]:
    """All prepare at once. After that only one at a time uses the GPU."""
    cells = {remote: {"contender": remote.name, "status": "ok"} for remote in remotes}
    times: dict[Remote, list[float]] = {remote: [] for remote in remotes}

    def running() -> list[Remote]:
        return [remote for remote in remotes if cells[remote]["status"] == "ok"]

    @contextmanager
    def cell_of(remote: Remote) -> Iterator[Line]:
        try:
            yield cells[remote]
        except Failure as failure:
            cells[remote]["status"] = str(failure)

    reference.request("expect", row)
    for remote in remotes:
        remote.request("prepare", row, False)
    for remote in remotes:
        with cell_of(remote) as cell:
            if not remote.answer():
                cell["status"] = "unsupported"
            cell["version"] = remote.call("describe")
    expected, distinct = reference.answer()
    for remote in running():
        with cell_of(remote) as cell:
            cell.update(remote.call("choose", row, expected))
    for _ in range(1 if row.is_sustained else TURNS):
        for remote in running():
            with cell_of(remote):
                times[remote].append(remote.call("time", row))
    for remote in running():
        cells[remote]["time_us"] = f"{statistics.median(times[remote]):.1f}"
    results = {**dict.fromkeys(RESULT_COLUMNS, ""), "measured_distinct_experts": f"{distinct:.2f}"}
    return [{**row.columns, **results, **cell, "status": " ".join(cell["status"].split())} for cell in cells.values()]


def compile_all(rows: list[Row], names: list[str], jobs: int, timeout: float) -> None:
    tasks: queue.SimpleQueue[tuple[str, Row] | None] = queue.SimpleQueue()
    for task in [*((name, row) for name in names for row in rows), *[None] * jobs]:
        tasks.put(task)

    def work(_: int) -> None:
        remote = Remote(names[0], timeout)
        for name, row in iter(tasks.get, None):
            if name != remote.name:
                remote.stop()
                remote = Remote(name, timeout)
            with suppress(Failure):  # The timed run meets it again, and reports it
                remote.call("prepare", row, True)
        remote.stop()

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(work, range(jobs)))


def run(rows: list[Row], names: list[str], output: Path, timeout: float) -> list[Line]:
    reference = Remote(REFERENCE, timeout)
    remotes = [Remote(name, timeout) for name in names]
    lines = []
    with output.open("w", encoding="utf-8", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, list(dict.fromkeys([*rows[0].columns, *RESULT_COLUMNS])))
        writer.writerow({column: as_text(column) for column in writer.fieldnames})
        for row in rows:
            measured = measure(row, reference, remotes)
            writer.writerows({column: as_text(cell) for column, cell in line.items()} for line in measured)
            times = ", ".join(f"{line['contender']} {line['time_us']}" for line in measured if line["time_us"])
            print(f"{layer_name(row.columns)} at {row.tokens}: {times}", file=sys.stderr)
            lines += measured
    print(f"Microseconds on {reference.call('describe')}.\n")
    for remote in (reference, *remotes):
        remote.stop()
    return lines


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula."""
    return "'" + cell if cell.startswith(("=", "+", "-", "@")) else cell


def parse_arguments() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser("python -m bench.side_by_side", description="Times moejit beside its peers.")
    parser.add_argument("suite", type=Path, help="a suite file, such as bench/h100.csv")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--csv", type=Path, metavar="FILE", help="a new file for the results")
    action.add_argument("--compile", type=int, metavar="JOBS", help="only fill the caches, with this many processes")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--layer", nargs="+", help="only the rows with these names")
    parser.add_argument("--tokens", nargs="+", type=int, help="only the rows with these token counts")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds after which a contender has hung")
    options = parser.parse_args()
    if options.csv and options.csv.exists():
        parser.error(f"{options.csv} exists; remove it or choose another name")
    if options.compile is not None and options.compile < 1:
        parser.error(f"--compile is {options.compile}, but must be at least 1")
    try:
        rows = read_suite(options.suite)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    rows = [row for row in rows if not options.layer or layer_name(row.columns) in options.layer]
    rows = [row for row in rows if not options.tokens or row.tokens in options.tokens]
    if not rows:
        parser.error(f"{options.suite} has no such rows; check --layer and --tokens")
    return options, rows


def main() -> int:
    options, rows = parse_arguments()
    names = list(dict.fromkeys(options.contenders))
    if options.compile:
        compile_all(rows, names, options.compile, options.timeout)
        return 0
    try:
        lines = run(rows, names, options.csv, options.timeout)
    except (Failure, OSError) as error:
        sys.exit(f"The run stopped: {error}")
    print(report(lines))
    return any(line["contender"] == OURS and line["status"] != "ok" for line in lines)


if __name__ == "__main__":
    sys.exit(main())
