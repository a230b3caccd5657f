"""Measure the resident memory over a long run, and the fraction of time in checkpoint saves.

    python benchmarks/endurance.py [any arguments of daod train]

Without arguments, it runs 5,000 steps of the default method with a tiny model on the demo's
scenes. The loader's workers are threads, so the measurements include them.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from daod_cli import main

from daod.demo.scenes import write_scenes
from daod.engine.checkpoints import Checkpoints
from daod.engine.trainer import Trainer

memory_samples, save_seconds = [], []


def step_and_record_memory(self, step, batch, original=Trainer.step):
    if (step + 1) % max(self.config.steps // 10, 1) == 0:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        memory_samples.append(f"{step + 1}: {pages * resource.getpagesize() >> 20}")
    return original(self, step, batch)


def save_and_record_time(self, step_count, original=Checkpoints.save):
    start = time.monotonic()
    original(self, step_count)
    save_seconds.append(time.monotonic() - start)


if __name__ == "__main__":
    Trainer.step, Checkpoints.save = step_and_record_memory, save_and_record_time
    with tempfile.TemporaryDirectory() as directory:
        if not (arguments := sys.argv[1:]):
            write_scenes(Path(directory), train=100, val=4, size=(128, 64))
            arguments = ["--src=cityscapes", "--tgt=foggy", f"--data-root={directory}", "--size=64"]
            arguments += ["--model=tiny-fpn", "--steps=5000"]
            arguments += [f"--set=adapt.{stage}_steps=0.04" for stage in ("labeller", "baseline")]
        start = time.monotonic()
        main(["train", f"--out={directory}/run", *arguments], standalone_mode=False)
        seconds = time.monotonic() - start
    print(f"Resident MB by step: {', '.join(memory_samples)}")
    total = sum(save_seconds)
    print(f"{len(save_seconds)} saves took {total:.2f} of {seconds:.0f} s: {total / seconds:.2%}")
