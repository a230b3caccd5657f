"""`daod predict`."""

from typing import Any

import click

import daod

from .detector_options import (
    build_precision_option,
    device_option,
    drop_unset_options,
    size_option,
    tile_option,
)


@click.command("predict")
@click.argument("run")
@click.argument("images", nargs=-1, required=True, metavar="IMAGES|VIDEO...")
@click.option("--out", required=True, metavar="DIR", help="Output directory.")
@click.option("--format", type=click.Choice(["coco", "yolo", "voc"]), help="[default: coco]")
@click.option(
    "--threshold",
    "--score-threshold",
    "threshold",
    type=click.FloatRange(0, 1),
    metavar="SCORE",
    help="The score threshold.  [default: those of `daod calibrate`, or 0.5]",
)
@size_option
@tile_option
@click.option(
    "--max-detections",
    type=click.IntRange(min=1),
    metavar="N",
    help="Maximum detections per image.  [default: raised automatically for dense images]",
)
@click.option(
    "--bands",
    metavar="R,G,B",
    help="One to three bands of multi-band images, numbered from 1.  [default: the model's]",
)
@click.option("--resume", is_flag=True, help="Continue an interrupted prediction in --out.")
@click.option(
    "--pictures/--no-pictures", default=True, help="Also draw the boxes on the images and videos."
)
@build_precision_option("fp32")
@device_option
def command(**options: Any) -> None:
    """Detect objects in image files, videos and directories.

    Every skipped file is reported. The results appear in --out only when they are complete.

    \b
    Examples:
      daod predict runs/daf-1 night_photos/ --out predictions
      daod predict runs/daf-1 a.jpg b.png --out labels --format yolo --no-pictures
      daod predict runs/daf-1 dashcam.mp4 --out predictions
      daod predict runs/daf-1 archive/ --out predictions --resume
    """
    summary = daod.predict(**drop_unset_options(options))
    skipped = f", {len(summary.skipped)} skipped" if summary.skipped else ""
    counts = {"images": summary.images, "video frames": summary.frames}
    inputs = " and ".join(f"{count} {unit}" for unit, count in counts.items() if count)
    click.echo(f"{summary.boxes} boxes in {inputs}{skipped}: {options['out']}")
