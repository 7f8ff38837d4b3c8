"""A Markdown table of a result file, with moejit's speed-up over each peer."""

import statistics
from collections import defaultdict

from .suite import ROW_COLUMNS, Line, layer_name

OURS = "moejit"
LOSS = 1.02


def _cell(line: Line) -> str:
    kind = line["status"].partition(":")[0]
    return {"ok": line["time_us"], "unsupported": ""}.get(kind, kind)


def _table(*lines: list[str]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (lines[0], ["---"] * len(lines[0]), *lines[1:])] + [""]


def report(lines: list[Line]) -> str:
    rows: dict[tuple[str, ...], dict[str, Line]] = defaultdict(dict)
    for line in lines:
        rows[(layer_name(line), *(line[column] for column in ROW_COLUMNS))][line["contender"]] = line
    names = list(dict.fromkeys(line["contender"] for line in lines))
    times = []
    speedups: dict[str, list[float]] = defaultdict(list)
    losses = []
    for (layer, *_, tokens), row in rows.items():
        peers = {name: float(line["time_us"]) for name, line in row.items() if line["status"] == "ok"}
        ours = peers.pop(OURS, None)
        speedup = ""
        if ours and peers:
            best = min(peers, key=peers.__getitem__)
            for name, time_us in {"the best of each row": peers[best], **peers}.items():
                speedups[name].append(time_us / ours)
            speedup = f"{peers[best] / ours:.2f}"
            if ours > LOSS * peers[best]:
                losses.append(f"- {layer} at {tokens} tokens is {ours / peers[best] - 1:.1%} slower than {best}.")
        times.append([layer, tokens, *(_cell(row[name]) if name in row else "" for name in names), speedup])
    means = [
        [name, str(len(each)), f"{statistics.geometric_mean(each):.2f}", f"{min(each):.2f} to {max(each):.2f}"]
        for name, each in speedups.items()
    ]
    failures = dict.fromkeys(
        f"- {line['contender']} {line['status']}" for line in lines if _cell(line) in ("failed", "wrong")
    )
    text = _table(["Layer", "Tokens", *names, "Best peer over ours"], *times)
    text += _table(["Peer", "Rows", "Its time over ours, in geometric mean", "Range"], *means) if means else []
    return "\n".join([*text, *losses, *failures])
