"""benchmarks/report.py, on made-up results."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent


def timed(seconds):
    return {"status": "ok", "median": seconds, "first_call": 1000 * seconds}


def test_it_rewrites_only_what_lies_between_the_markers(tmp_path):
    fast = {"torch": timed(8e-3), "jax": {"status": "wrong"}, "opweave": timed(1e-3)}
    slow = {"torch": timed(3e-6), "jax": timed(1e-6), "opweave": timed(2e-6)}
    workloads = {
        "fast": {"engines": fast, "best_peer": "torch", "ratio": 8.0},
        "slow": {"engines": slow, "best_peer": "jax", "ratio": 0.5},
    }
    setup = {"cpu": "A CPU", "threads": 2, "cold": True, "versions": {}, "arguments": []}
    (tmp_path / "in.json").write_text(json.dumps(setup | {"geomean": 2.0, "workloads": workloads}))
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    report = [sys.executable, ROOT / "benchmarks" / "report.py", "in.json", "--root", "."]
    sweep = {"geomean": 1.5, "untuned": 1.04, "ratios": {"flip": 9.0, "roll": 0.6, "pad": 0.9}}
    (tmp_path / "sweep.json").write_text(json.dumps(setup | sweep))
    subprocess.run([*report, "--sweep", "sweep.json"], cwd=tmp_path, check=True)

    readme, before = ((root / "README.md").read_text("utf-8") for root in (tmp_path, ROOT))
    assert "**2.00 times**" in readme and "from 0.50 (`slow`) to 8.00 (`fast`)" in readme
    assert "left out: 1." in readme and readme.count("Hardware:") == before.count("Hardware:")
    assert readme.split("<!-- /sweep -->")[1] == before.split("<!-- /sweep -->")[1]
    assert "slower in 2 of them, and slowest at 0.60: roll." in readme
    page = (tmp_path / "docs" / "performance.md").read_text("utf-8")
    assert "| `fast` | 8.00 ms | wrong | **1.00 ms** | 8.00 |" in page
    assert "| `slow` | 3.00 ms | **1.00 ms** | 2.00 ms |" in page
    assert "| roll | 0.60 |\n| pad | 0.90 |\n<!-- /sweep -->" in page
    assert "0.50  jax" in ElementTree.parse(tmp_path / "docs" / "speed.svg").getroot().itertext()
