#!/usr/bin/env python3
"""Compares the default and a full search with an exhaustive one, on shapes that are not presets."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

SHAPES = {
    "bf16": "--experts 48 --top-k 4 --hidden 1536 --intermediate 640",
    "fp8_block": "--experts 96 --top-k 6 --hidden 2560 --intermediate 384",
    "int4": "--experts 40 --top-k 4 --hidden 2304 --intermediate 896",
}
MOST_SEARCH_SECONDS = 60
MOST_OVER_EXHAUSTIVE = 1.02
MOST_OVER_TUNED = 1.10


def compare(layer: dict[str, Any]) -> bool:
    """Prints each range's ratios, which are of times taken in turns, and says whether the layer meets the goals."""
    if not all(one.get("exhaustive") for one in layer["ranges"]):
        print("The budget ended before the grid did")
        return False
    print(f"{'tokens':>8} {'default/tuned':>14} {'tuned/best':>11} {'tried':>6} {'of':>5}  tuned, the grid's fastest")
    over_tuned, over_best = [], []
    for one in layer["ranges"]:
        grid = one["exhaustive"]
        over_tuned.append(grid["default_us"] / grid["tuned_us"])
        over_best.append(grid["tuned_us"] / min(grid["tuned_us"], grid["fastest_us"]))
        print(
            f"{one['tokens']:8} {over_tuned[-1]:14.3f} {over_best[-1]:11.3f} {one['candidates_tried']:6} "
            f"{grid['configs_tried']:5}  {one['config']} {grid['config']}"
        )
    print(
        f"Search: {layer['search_seconds']:.1f} s; with the grid, {layer['seconds']:.1f} s\n"
        f"Tuned over exhaustive: {geometric_mean(over_best):.4f} in geometric mean, {max(over_best):.4f} at worst\n"
        f"Default over tuned: {geometric_mean(over_tuned):.4f} in geometric mean, {max(over_tuned):.4f} at worst"
    )
    return (
        layer["search_seconds"] <= MOST_SEARCH_SECONDS
        and geometric_mean(over_best) <= MOST_OVER_EXHAUSTIVE
        and geometric_mean(over_tuned) <= MOST_OVER_TUNED
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `moejit tune`.")
    parser.add_argument("--moejit", default="moejit", help="the command")
    parser.add_argument("--weights", choices=SHAPES, action="append", help="only this shape; repeatable")
    parser.add_argument("--reports", type=Path, help="a folder in which to keep each whole report")
    options, extra = parser.parse_known_args()

    met = []
    for weights in options.weights or SHAPES:
        flags = f"--weights {weights} {SHAPES[weights]}"
        print(f"\n{flags}", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            command = [
                options.moejit,
                "tune",
                *flags.split(),
                "--exhaustive",
                "--no-extras",
                "--json",
                "--cache",
                cache,
            ]
            tuning = subprocess.run([*command, *extra], stdout=subprocess.PIPE, text=True, check=False)
        if tuning.returncode != 0:
            raise SystemExit("moejit tune failed")
        output = tuning.stdout
        if options.reports:
            (options.reports / f"{weights}.json").write_text(output)
        met.append(compare(json.loads(output)["layers"][0]))
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
