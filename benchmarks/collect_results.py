"""Merge the outputs of gpu_check.sh into one JSON file. Exits with 1 if a stage failed."""

import json
import re
import sys
from pathlib import Path

import torch


def main(output_directory: Path) -> int:
    stages = {}
    for line in (output_directory / "logs" / "stages.tsv").read_text().splitlines():
        name, outcome, seconds = line.split("\t")
        last_lines = (output_directory / "logs" / f"{name}.log").read_text().splitlines()[-20:]
        stages[name] = {"outcome": outcome, "seconds": int(seconds), "last_lines": last_lines}
        print(f"{name:10} {seconds:>4} s  {outcome}")

    benchmarks = {}
    for path in sorted(output_directory.glob("*.benchmark.json")):
        text = path.read_text()  # empty if the stage timed out
        cases = json.loads(text)["benchmarks"] if text else []
        benchmarks[path.name.split(".")[0]] = {case["name"]: case["extra_info"] for case in cases}

    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if gpu_name is None:
        path = output_directory / "cpu.json"
    else:
        slug = re.sub(r"[^a-z0-9]+", "-", gpu_name.lower()).strip("-")
        path = Path(__file__).parent / "results" / f"gpu-{slug}.json"
        path.parent.mkdir(exist_ok=True)
    report = {
        "gpu": gpu_name,
        "torch": torch.__version__,
        "stages": stages,
        "benchmarks": benchmarks,
    }
    path.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Wrote {path}")
    return any(stage["outcome"].startswith("failed") for stage in stages.values())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
