"""Presets: default settings, which a method's preset and then the user's settings override."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {
        "model": "r18-fpn",
        "steps": 500,
        "batch": 2,
        "size": 256,
        "optimizer": {
            "kind": "adamw",
            "lr": 1e-3,
            "pretrained_lr": 0.05,
            "weight_decay": 1e-4,
            "warmup": 0.05,
            "decay": "linear",
            "drop_at": 0.6,
        },
    },
    # ALDI's 25,000 steps of SGD, with its learning rate of 0.06 for 48 images scaled to 8.
    "accurate": {
        "model": "r50-fpn",
        "steps": 25_000,
        "batch": 4,
        "optimizer": {"kind": "sgd", "lr": 0.01, "weight_decay": 1e-4, "warmup": 0.04},
    },
    # DA Faster R-CNN's schedule, at the image size of its authors' code.
    "paper": {
        "model": "vgg16",
        "steps": 70_000,
        "batch": 1,
        "size": 600,
        "max_size": 1000,
        "optimizer": {
            "kind": "sgd",
            "lr": 0.001,
            "weight_decay": 5e-4,
            "decay": "step",
            "drop_at": 5 / 7,
        },
    },
}

# Under `accurate`, self-training runs for this many epochs of the larger domain at the preset's
# batch size: at least the minimum for its class count, and at most the preset's steps.
ACCURATE_EPOCHS = 40
ACCURATE_MIN_STEPS, ACCURATE_MIN_STEPS_PER_CLASS = 2000, 500

SIZE_RANGE = (600, 1024)  # the default size is the images' median shorter side, clamped to this
MAX_ASPECT_RATIO = 4  # the default max_size, as a multiple of the size
EMA_WINDOW_FRACTIONS = {"flip": 0.0, "strong": 0.1}  # the default `ema` of each `augment`

# CycleGAN's recipe: a constant learning rate for half of the epochs, then linear decay to 0.
SHIFT_EPOCHS = 200
_CYCLEGAN: dict[str, Any] = {
    "batch": 1,
    "size": 286,
    "crop": 256,
    "optimizer": {
        "kind": "adamw",
        "lr": 2e-4,
        "weight_decay": 0,
        "momentum": 0.5,
        "clip": 1e9,
        "decay": "linear",
        "drop_at": 0.5,
    },
}
SHIFT_PRESETS = {
    "fast": {
        "steps": 200,
        "batch": 2,
        "size": 96,
        "crop": 64,
        "optimizer": _CYCLEGAN["optimizer"] | {"lr": 1e-3},
        "network": {
            "width": 8,
            "blocks": 3,
            "skip": True,
            "tone": True,
            "norm": False,
            "identity": 1.0,
            "cycle": 2.0,
            "discriminator_width": 16,
        },
    },
    "accurate": _CYCLEGAN,
    "paper": _CYCLEGAN,
}
