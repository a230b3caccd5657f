"""`daod export`."""

from typing import Any

import click

import daod

from .detector_options import drop_unset_options


@click.command("export")
@click.argument("run", required=False)
@click.option(
    "--out",
    metavar="FILE",
    help="A .onnx or .pth file.  [default: the run's model.onnx or model.pth]",
)
@click.option(
    "--format",
    type=click.Choice(["onnx", "torchvision"]),
    help="torchvision is for r50-fpn only.  [default: from the suffix of --out, or onnx]",
)
@click.option(
    "--max-detections",
    type=int,
    metavar="N",
    help="Maximum detections per image.  [default: the run's limit]",
)
@click.option(
    "--score-threshold",
    type=float,
    metavar="S",
    help="The minimum score.  [default: from daod calibrate, or the detector's 0.05]",
)
@click.option(
    "--input-size",
    metavar="HxW",
    help="The images' height and width, for a static, batched ONNX model.  [default: any size]",
)
@click.option(
    "--batch",
    type=int,
    metavar="N",
    help="Images per call, for a batched ONNX model.  [default: 1 with --input-size]",
)
@click.option("--force", is_flag=True, help="Replace an existing file.")
def command(**options: Any) -> None:
    """Export a run, by default the latest, for inference without daod.

    The ONNX file takes an RGB image of any size, as uint8 [height, width, 3], and returns boxes in
    input pixels, scores and labels. The torchvision state dict comes with a JSON file of class
    names and constructor arguments.

    \b
    Examples:
      daod export runs/daf-1 --out detector.onnx
      daod export runs/daf-1 --out static.onnx --input-size 480x640 --batch 4
      daod export runs/daf-1 --format torchvision
    """
    for path in daod.export(**drop_unset_options(options)):
        click.echo(f"Wrote {path}")
