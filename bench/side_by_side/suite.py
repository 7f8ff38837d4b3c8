"""The rows of a suite file, and the CSV files that suites and results share."""

import csv
import math
import re
from dataclasses import dataclass
from pathlib import Path

BYTES_PER_WEIGHT = {"bf16": 2, "fp8_block": 1, "int4": 0.5, "mxfp4": 0.5}
COLD_BYTES = 1.5e9
LAYER_SIZES = ("experts", "top_k", "hidden", "intermediate")
ROW_COLUMNS = ("weights", *LAYER_SIZES, "tokens")

Line = dict[str, str]


@dataclass(frozen=True)
class Layer:
    weights: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    @property
    def cold_copies(self) -> int:
        size = self.experts * 3 * self.hidden * self.intermediate * BYTES_PER_WEIGHT[self.weights]
        return min(24, math.ceil(COLD_BYTES / size))


@dataclass(frozen=True)
class Row:
    layer: Layer
    tokens: int
    distinct_experts: float
    columns: Line

    @property
    def calls(self) -> int:
        return 24 if self.tokens <= 16 else 8 if self.tokens <= 1024 else 4

    @property
    def is_sustained(self) -> bool:
        """Whether it is timed in one long run, as the power limit may bind it."""
        return self.rows_per_expert > 100

    @property
    def slots(self) -> int:
        return self.tokens * self.layer.top_k

    @property
    def rows_per_expert(self) -> float:
        return self.slots / self.distinct_experts


def layer_name(line: Line) -> str:
    return line.get("layer") or " ".join(line[column] for column in ("weights", *LAYER_SIZES))


def read_lines(path: Path, required: tuple[str, ...]) -> list[Line]:
    """A CSV file's lines, by lower-case column. Raises ValueError where it is not such a file."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            table = [[cell.strip() for cell in cells] for cells in csv.reader(file) if "".join(cells).strip()]
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(f"{path} is not CSV in UTF-8 ({error}); save it as that") from error
    header = [name.lower() for name in table[0]] if table else []
    for name in required:
        if header.count(name) != 1:
            raise ValueError(f"{path} needs one column named {name}, in a header that commas separate")
    for cells in table[1:]:
        if len(cells) != len(header):
            raise ValueError(f"{path} has {len(header)} columns, but this line has {len(cells)}: {','.join(cells)}")
    return [dict(zip(header, cells)) for cells in table[1:]]


def _positive(line: Line, column: str) -> int:
    if not line[column].isdecimal() or int(line[column]) == 0:
        raise ValueError(f"{layer_name(line)}: {column} is '{line[column]}', but must be a whole number from 1")
    return int(line[column])


def _row(line: Line) -> Row:
    layer = Layer(line["weights"].lower(), *(_positive(line, column) for column in LAYER_SIZES))
    if layer.weights not in BYTES_PER_WEIGHT:
        raise ValueError(f"{layer_name(line)}: weights is '{layer.weights}'; use one of {', '.join(BYTES_PER_WEIGHT)}")
    if layer.top_k > layer.experts:
        raise ValueError(f"{layer_name(line)}: top_k is {layer.top_k}, but there are only {layer.experts} experts")
    tokens = _positive(line, "tokens")
    if not (distinct := line.get("distinct_experts")):
        return Row(layer, tokens, layer.experts * (1 - (1 - layer.top_k / layer.experts) ** tokens), line)
    if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]*)?", distinct):
        raise ValueError(f"{layer_name(line)}: distinct_experts is '{distinct}'; give a number from 1, or nothing")
    return Row(layer, tokens, float(distinct), line)


def read_suite(path: Path) -> list[Row]:
    return [_row(line) for line in read_lines(path, ROW_COLUMNS)]
