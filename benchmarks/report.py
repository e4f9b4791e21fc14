"""Write run.py's results into docs/performance.md, the README and its chart, docs/speed.svg."""

import argparse
import io
import json
import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from run import SUBJECT, duration

ROOT = Path(__file__).resolve().parent.parent
FASTER, SLOWER = "#2a6fb0", "#c8553d"


def table(heading, rows):
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows])


def times(engines, key):
    """A cell for each engine, with the shortest time in bold."""
    best = min((r[key] for r in engines.values() if r["status"] == "ok"), default=None)

    def cell(result):
        if result["status"] != "ok":
            return result["status"]
        text = duration(result[key]).replace("us", "µs")
        return f"**{text}**" if result[key] == best else text

    return [*map(cell, engines.values())]


def hardware(results):
    threads = results["threads"]
    return f"{results['cpu']}, {threads} thread{'s' * (threads > 1)}"


def headline(results):
    rows = results["workloads"]
    ratios = {name: row["ratio"] for name, row in rows.items() if row["ratio"]}
    lowest, highest = min(ratios, key=ratios.get), max(ratios, key=ratios.get)
    engines = [
        (engine, r["status"]) for row in rows.values() for engine, r in row["engines"].items()
    ]
    peers = dict.fromkeys(e for e, status in engines if e != SUBJECT and status == "ok")
    lines = [
        f"Against the fastest of {', '.join(peers)} on each workload,",
        f"opweave is **{results['geomean']:.2f} times** as fast, as a geometric mean over "
        f"{len(ratios)} f32 workload{'s' * (len(ratios) > 1)}.",
    ]
    if len(ratios) > 1:
        lines.append(
            f"The range is from {ratios[lowest]:.2f} (`{lowest}`) "
            f"to {ratios[highest]:.2f} (`{highest}`)."
        )
    if absent := sum(status not in ("ok", "n/a") for _, status in engines):
        lines.append(f"Results that are absent or wrong, and so left out: {absent}.")
    return "\n".join([*lines, f"Hardware: {hardware(results)}."])


def command_of(results, file):
    return re.sub(r"--json[= ]\S+", f"--json {file}", " ".join(results["arguments"]))


def tables(results):
    rows = results["workloads"]
    engines = list(next(iter(rows.values()))["engines"])
    command = command_of(results, "results.json")
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    calls = [
        [
            f"`{name}`",
            *times(row["engines"], "median"),
            f"{row['ratio']:.2f}" if row["ratio"] else "-",
        ]
        for name, row in rows.items()
    ]
    firsts = [[f"`{name}`", *times(row["engines"], "first_call")] for name, row in rows.items()]
    return "\n\n".join(
        [
            headline(results),
            f"Command: `python benchmarks/run.py {command}`.\nVersions: {versions}.",
            "Median time of a call:",
            table(["Workload", *engines, f"best peer / {SUBJECT}"], calls),
            f"The first call, with {'empty' if results['cold'] else 'warm'} compile caches:",
            table(["Workload", *engines], firsts),
        ]
    )


def sweep_headline(sweep):
    ratios = sweep["ratios"]
    lowest, behind = min(ratios, key=ratios.get), sum(ratio < 1 for ratio in ratios.values())
    return "\n".join(
        [
            f"On {len(ratios)} timings of everyday ops, shapes and layouts, opweave is",
            f"**{sweep['geomean']:.2f} times** as fast as eager PyTorch, as a geometric mean in "
            "which no ratio counts as more than 4.",
            f"It is slower in {behind} of them, and slowest at {ratios[lowest]:.2f}: {lowest}.",
            f"Hardware: {hardware(sweep)}.",
        ]
    )


def sweep_table(sweep):
    behind = sorted((ratio, name) for name, ratio in sweep["ratios"].items() if ratio < 1)
    rows = [[name, f"{ratio:.2f}"] for ratio, name in behind]
    tuning = (
        sweep["untuned"] and f"Untuned, they take {sweep['untuned']:.2f} times as long as tuned."
    )
    parts = [
        sweep_headline(sweep),
        f"Command: `python benchmarks/sweep.py {command_of(sweep, 'sweep.json')}`.",
        tuning,
        table(["Where it is slower", f"torch / {SUBJECT}"], rows),
    ]
    return "\n\n".join(filter(None, parts))


def chart(results):
    rows = {name: row for name, row in results["workloads"].items() if row["ratio"]}
    ratios = [row["ratio"] for row in rows.values()]
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(rows), ratios, 0.7, color=[FASTER if r >= 1 else SLOWER for r in ratios])
    labels = [f"{row['ratio']:.2f}  {row['best_peer']}" for row in rows.values()]
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, zorder=1)
    axes.set_xlim(0, 1.3 * max(1, *ratios))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(f"fastest peer's time / {SUBJECT}'s time (above 1, {SUBJECT} is faster)")
    axes.set_title(f"Speed against the fastest peer: {hardware(results)}", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": SUBJECT}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def filled(text, marker, contents):
    """`text` with `contents` between `<!-- marker -->` and `<!-- /marker -->`."""
    before, start, rest = text.partition(f"<!-- {marker} -->")
    _, end, after = rest.partition(f"<!-- /{marker} -->")
    if not end:
        sys.exit(f"the markers <!-- {marker} --> and <!-- /{marker} --> are missing")
    return f"{before}{start}\n{contents}\n{end}{after}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that run.py --json wrote")
    parser.add_argument("--scaling", type=Path, metavar="FILE", help="what scaling.py printed")
    parser.add_argument("--sweep", type=Path, metavar="FILE", help="what sweep.py --json wrote")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to write into")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    if "cpu" not in results:
        parser.error(f"{options.results} was not written by benchmarks/run.py --json")
    if not results["geomean"]:
        parser.error(f"{options.results} has no workload with both {SUBJECT} and a peer")

    readme, page = options.root / "README.md", options.root / "docs" / "performance.md"
    made = {
        readme: filled(readme.read_text("utf-8"), "speed", headline(results)),
        page: filled(page.read_text("utf-8"), "results", tables(results)),
        page.with_name("speed.svg"): chart(results),
    }
    if options.sweep:
        sweep = json.loads(options.sweep.read_text())
        made[readme] = filled(made[readme], "sweep", sweep_headline(sweep))
        made[page] = filled(made[page], "sweep", sweep_table(sweep))
    if options.scaling:
        printed = options.scaling.read_text().strip()
        made[page] = filled(made[page], "scaling", f"```text\n{printed}\n```")
    for path, text in made.items():
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
