"""`daod train`."""

from typing import Any

import click

import daod

from .data_options import classes_option, data_root_option, map_option
from .detector_options import build_precision_option, device_option, drop_unset_options
from .settings_options import domain_options, merge_set_options, model_options, preset_options


@click.command("train")
@domain_options
@click.option(
    "--tgt-labelled",
    multiple=True,
    metavar="DATA",
    help="A few labelled target images to train on. May be repeated.",
)
@click.option("--val", metavar="DATA", help="A labelled dataset to evaluate on after training.")
@click.option("--out", metavar="RUN", help="The run directory.  [default: runs/METHOD-N]")
@click.option("--resume", is_flag=True, help="Resume the run, or start it if it does not exist.")
@click.option(
    "--method",
    metavar="NAME",
    help="teacher, source, daf, divmatch, dt or diversify.  [default: teacher]",
)
@preset_options
@model_options
@click.option(
    "--time-budget",
    type=float,
    metavar="MINUTES",
    help="Train for as many steps as fit this time on this machine, in place of --steps.",
)
@click.option(
    "--teacher",
    multiple=True,
    metavar="NAME",
    help="auto, dinov2, hf:ID, a run, or a file of predictions. May be repeated.  [default: auto]",
)
@click.option("--augment", metavar="NAME", help="flip, or strong, which also uses an EMA model.")
@click.option(
    "--init",
    metavar="RUN",
    help="Start from a run, at its input size, or from a torchvision Faster R-CNN's weights. "
    "Without --src, adapt it on --tgt alone.",
)
@classes_option
@map_option
@click.option("--shifts", metavar="DIR", help="The image translators' directory: shift's --out.")
@click.option(
    "--shifted",
    multiple=True,
    metavar="DIR",
    help="Externally translated source images, as another domain of divmatch. May be repeated.",
)
@click.option(
    "--accumulate",
    is_flag=True,
    default=None,
    help="Accumulate gradients over micro-batches, to save memory.",
)
@click.option(
    "--checkpoint-every",
    type=click.IntRange(1),
    metavar="N",
    help="Steps between checkpoints.  [default: an interval with 1% overhead]",
)
@click.option("--report/--no-report", default=True, help="Write report.html to the run.")
@build_precision_option("auto")
@device_option
@data_root_option
def command(set_options: list[dict[str, Any]], mapping: dict[str, str], **options: Any) -> None:
    """Train a detector on labelled images and adapt it to unlabelled ones.

    DATA is a benchmark name, a dataset directory, a COCO json, a YOLO yaml or a directory of
    images. It may end in :SPLIT. The preset supplies the defaults.

    \b
    Examples:
      daod train --src cityscapes --tgt foggy
      daod train --src day/data.yaml --tgt night_photos/ --classes car,person
      daod train --src day/data.yaml --method source --augment strong
      daod train --src cityscapes --tgt foggy --method daf --set adapt.consistency=0
    """
    daod.train(**merge_set_options(set_options, drop_unset_options({"map": mapping, **options})))
