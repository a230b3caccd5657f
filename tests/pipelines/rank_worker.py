"""One rank of test_distributed_training.py. Arguments: DATA_ROOT OUTPUT_DIRECTORY."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import timm
import torch

import daod
from daod.engine.optimizer import Optimizer
from daod.engine.trainer import Trainer
from daod.pipelines import pipeline
from daod.pipelines.pretrained import copy_pretrained
from daod.runtime import distributed
from tests.support import TINY_SHIFT, train_tiny_run

CASES = {
    "source": {"method": "source", "augment": "strong", "detector": {"roi": {"dropout": 0.5}}},
    "daf": {"method": "daf", "augment": "strong"},
    "daf-accumulate": {"method": "daf", "accumulate": True},
    "divmatch": {"method": "divmatch", "shift": TINY_SHIFT},
    "divmatch-accumulate": {"method": "divmatch", "shift": TINY_SHIFT, "accumulate": True},
    "pretrained": {"method": "source", "model": "r18-fpn", "size": 32},
    "teacher": {"method": "teacher", "classes": ["car"]},
    "aldi": {"method": "teacher", "adapt": {"labeller": "average", "erase": True}},
    "transformers": {"method": "source", "steps": 2},  # its unused parameters affect step 2
}
FP32_SETTINGS = {"precision": "fp32"}  # in bf16, how a batch is split changes the rounding
GRADIENT_SETTINGS = FP32_SETTINGS | {"steps": 1, "batch": 4, "optimizer": {"lr": 1e-20}}
RESTART_SETTINGS = FP32_SETTINGS | {"steps": 6, "checkpoint_every": 2, "resume": True}
RESTART_SETTINGS |= {"preset": "paper", "batch": 2}


def write_weights(file):
    if os.environ.get("RANK", "0") == "0":
        torch.manual_seed(5)
        torch.save(timm.create_model("resnet18", zero_init_last=False).state_dict(), file)
    return file


def move_pretrained(files, run):
    """Delete the originals too, as a rank on another node may not have them."""
    copy_pretrained(files, run)
    for file in files.values():
        file.unlink()


def compute_gradients(data_root, output_directory):
    """Return each case's gradients in its last step."""
    gradients, original_step = {}, Optimizer.step

    def record_gradients(self, *args):
        gradients[name] = {
            key: parameter.grad.clone()
            for key, parameter in self.parameters.items()
            if parameter.grad is not None or name != "transformers"
        }
        return original_step(self, *args)

    Optimizer.step = record_gradients
    try:
        for name, settings in CASES.items():
            weights = (
                write_weights(output_directory / "resnet18.pth") if name == "pretrained" else None
            )
            model = {"model": f"hf:{output_directory / 'model'}"} if name == "transformers" else {}
            with mock.patch.object(pipeline, "copy_pretrained", move_pretrained):
                train_tiny_run(
                    data_root,
                    output_directory / name,
                    weights=weights,
                    **GRADIENT_SETTINGS | settings | model,
                )
    finally:
        Optimizer.step = original_step
    return gradients


def main(data_root, output_directory):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        original_step = Trainer.step

        def kill_rank_or_step(self, step_index, batch):
            if step_index == 3 and distributed.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return original_step(self, step_index, batch)

        Trainer.step = kill_rank_or_step
    train_tiny_run(data_root, output_directory / "restarted", **RESTART_SETTINGS)
    train_tiny_run(data_root, output_directory / "started-with-one-rank", **RESTART_SETTINGS)
    gradients = compute_gradients(data_root, output_directory)
    scores = daod.evaluate(output_directory / "trained", "cityscapes:train")
    if os.environ["RANK"] == "0":
        torch.save(gradients, output_directory / "gradients.pt")
        (output_directory / "scores.json").write_text(json.dumps(scores.to_dict()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
