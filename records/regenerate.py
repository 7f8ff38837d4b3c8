#!/usr/bin/env python3
"""Tunes the presets on this GPU and writes the table that the library builds in for it."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

MAX_TOKENS = 16384
# What a line keeps of a range in which the default was beaten.
KEPT_FIELDS = ("tokens", "config", "default_us", "tuned_us", "lower")


def presets(moejit: str) -> list[str]:
    """The help is the command's one list of them."""
    text = subprocess.check_output([moejit, "tune", "--help"], text=True)
    return re.split(r"[,\s]+", text.partition("Presets:")[2].strip())


def table_line(layer: dict[str, Any], cache: str) -> str:
    record = json.loads(Path(cache, layer["records"], "1.json").read_text())
    ranges = [
        {field: one[field] for field in KEPT_FIELDS if field in one}
        for one in layer["ranges"]
        if one["config"] != one["default_config"] or "lower" in one
    ]
    key = {field: record[field] for field in ("spec", "target", "hardware")}
    line = {"layer": layer["layer"], **key, "max_tokens": MAX_TOKENS, "ranges": ranges}
    return json.dumps(line, separators=(",", ":"))


def is_measured(layer: dict[str, Any]) -> bool:
    return "error" not in layer and bool(layer["ranges"]) and all(one["candidates_tried"] for one in layer["ranges"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `moejit tune`.")
    parser.add_argument("--moejit", default="moejit", help="the command")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="the folder for HARDWARE.jsonl")
    parser.add_argument("--report", type=Path, help="also keep the whole report in this file")
    parser.add_argument("--full", action="store_true", help="a full search of each layer, in place of a quick one")
    options, extra = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as cache:
        command = [options.moejit, "tune", *presets(options.moejit), "--no-extras", "--json", "--cache", cache]
        command += ["--max-tokens", str(MAX_TOKENS), *([] if options.full else ["--quick"]), *extra]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
        if not output:
            raise SystemExit("moejit tune failed, so nothing was written")
        report = json.loads(output)
        lines = [table_line(layer, cache) for layer in report["layers"] if is_measured(layer)]

    if options.report:
        options.report.write_text(output)
    table = options.out / f"{report['hardware']}.jsonl"
    table.write_text("".join(f"{line}\n" for line in lines))
    print(f"{table}: {len(lines)} layers on {report['gpu']}, in {report['seconds']:.0f} s")
    if missing := [layer["layer"] for layer in report["layers"] if not is_measured(layer)]:
        raise SystemExit(f"Left out, as not every range was measured: {', '.join(missing)}")


if __name__ == "__main__":
    main()
