"""`daod.train`: resolves the config and runs the method's pipeline."""

import logging
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from daod.api.arguments import to_path_list
from daod.api.evaluate import evaluate
from daod.evaluation import print_scores
from daod.evaluation.scoring import check_evaluable
from daod.pipelines import latest_run
from daod.pipelines.config import TrainConfig
from daod.pipelines.config_resolution import (
    ResolvedSettings,
    check_batch_size,
    finalize_config_for_run,
    resolve_config,
)
from daod.pipelines.domains import Domains
from daod.pipelines.pipeline import RunContext, run_pipeline
from daod.pipelines.recipes import RECIPES
from daod.pipelines.resuming import list_explicit_keys
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.time_budget import apply_time_budget, check_time_budget
from daod.runtime import distributed
from daod.utils.file_io import write_text
from daod.utils.progress import console_output, is_quiet
from daod.utils.settings import PathLike, merge_settings

logger = logging.getLogger(__name__)


def train(
    src: PathLike | Sequence[PathLike] | None = None,
    tgt: PathLike | Sequence[PathLike] | None = None,
    *,
    tgt_labelled: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    config: PathLike | None = None,
    shifted: Sequence[PathLike] = (),
    teacher: PathLike | Sequence[PathLike] = (),
    time_budget: float | None = None,
    report: bool = True,
    quiet: bool = False,
    **settings: Any,
) -> Path:
    """Train a detector on labelled `src`, adapt it to unlabelled `tgt`, and return the run's path.

    Args:
        src: may be omitted with `init`, which adapts that model without its source data.
        tgt_labelled: labelled target images, which "teacher" trains on as a further domain.
        out: the run directory; by default a new one under runs/.
        resume: resume from the run's last checkpoint, or start the run if it does not exist.
        config: a TOML file of settings, which the other arguments override.
        shifted: directories of translated source images, as additional domains of "divmatch".
        teacher: the values of `--teacher`.
        time_budget: the minutes until the model is saved, from which a new run derives `steps`.
        report: write report.html to the run directory.
        quiet: print nothing but warnings.
        settings: any key of that file: `method="daf"`, `steps=1000`, `classes=["car"]`,
            `map={"van": "car"}`, `adapt={"instance": 0}` and so on.
    """
    start_time = time.monotonic()
    if time_budget is not None:
        check_time_budget(time_budget)
    resolve = partial(resolve_config, has_time_budget=time_budget is not None)
    if shifted:
        settings = merge_settings(settings, {"adapt": {"folders": to_path_list(shifted)}})
    if teacher:
        teachers = [teacher] if isinstance(teacher, str | os.PathLike) else teacher
        settings = merge_settings(settings, {"adapt": {"teachers": list(teachers)}})
    settings = {"src": src, "tgt": tgt, "tgt_labelled": tgt_labelled, **settings}
    with console_output(quiet=quiet):
        resolved = resolve(settings, config, out)
        with distributed.join_process_group(resolved.device):
            is_main_process = distributed.get_rank() == 0
            is_distributed = distributed.get_world_size() > 1
            get_default_directory = partial(
                latest_run.get_default_run_directory, resolved.config.method, resume=resume
            )
            run = RunDirectory(out or distributed.run_on_main_process(get_default_directory))
            if resume and not out:
                resolved = resolve(settings, config, run.path)
            distributed.run_on_main_process(partial(run.check_available, resume=resume))
            context = _build_run_context(resolved, run)
            recipe = RECIPES[context.config.method]
            if time_budget and not distributed.run_on_main_process(lambda: run.started):
                context = apply_time_budget(recipe, context, time_budget, start_time)
            for line in _describe_run(context.config, context.domains, run):
                logger.info("%s", line)
            # Check again: another process may have used the directory while the data was read.
            distributed.run_on_main_process(partial(run.check_available, resume=resume))
            stages = recipe(context.config)
            run_pipeline(stages, context, on_start=lambda: latest_run.record_latest_run(run.path))

        _evaluate_and_report(
            context, report=report, is_main_process=is_main_process, is_distributed=is_distributed
        )
    return run.path


def _evaluate_and_report(
    context: RunContext, *, report: bool, is_main_process: bool, is_distributed: bool
) -> None:
    """Write scores.json and any missing report, from one pass if both are on the same data."""
    from daod.reporting import write_report
    from daod.reporting.datasets import is_default_target

    run, val, result = context.run, context.domains.val, None
    report = report and is_main_process and not run.report_file.exists()
    if report and val and not is_distributed and is_default_target(run, val):
        result = write_report([run.path], device=context.device)
    if val:
        scores = result.scores.get(run.path) if result else None
        scores = scores or evaluate(run.path, val, device=context.device)
        if is_main_process:
            write_text(run.scores_file, msgspec.json.encode(scores.to_dict()).decode())
        if not is_quiet():
            print_scores(scores)
    if report:
        for line in (result or write_report([run.path], device=context.device)).summary:
            logger.info("%s", line)


def _build_run_context(resolved: ResolvedSettings, run: RunDirectory) -> RunContext:
    """Open the data, and finalize the config or restore the one that `run` has stored."""
    config, world_size = resolved.config, distributed.get_world_size()
    logger.info(
        "method %s, model %s, preset %s, device %s, precision %s%s",
        *(config.method, config.model, config.preset, resolved.device, resolved.precision),
        f", {world_size} ranks" if world_size > 1 else "",
    )
    fingerprints = distributed.run_on_main_process(
        lambda: run.read_manifest().fingerprints if run.started else {}
    )
    requested, domains = finalize_config_for_run(resolved, fingerprints.get("src"))
    explicit_keys = list_explicit_keys(resolved.overrides)
    config = distributed.run_on_main_process(partial(run.restore_config, requested, explicit_keys))
    check_batch_size(config)
    if domains.val:
        check_evaluable(domains.val.with_classes(None, config.map), domains.classes)
    return RunContext(
        config=config,
        domains=domains,
        run=run,
        device=resolved.device,
        precision=resolved.precision,
        overrides=resolved.overrides,
    )


def _describe_run(config: TrainConfig, domains: Domains, run: RunDirectory) -> list[str]:
    initialization = f"init {config.init}" if config.init else f"weights {config.weights}"
    lines = [
        f"{config.steps} steps, batch {config.batch} per domain, size {config.size}"
        + (f" (target {config.target_size})" if config.target_size != config.size else "")
        + (f", crop size {config.crop}" if config.crop else ""),
        f"{initialization}, learning rate {config.optimizer.lr:.2g}, augment {config.augment}, "
        f"ema {config.ema:g}, seed {config.seed}",
    ]
    adapt = config.to_schema().adapt
    if teachers := dict.fromkeys(filter(None, [adapt.get("labeller"), *adapt.get("teachers", ())])):
        lines.append(f"teacher {', '.join(teachers)}")
    for name, dataset in domains.datasets.items():
        unused = " (not trained on)" if name == "tgt" and not config.needs_target() else ""
        lines.append(f"{name}: {dataset.name}, {len(dataset)} images{unused}")
        lines += [f"  {note}" for note in dataset.notes]
    return [*lines, f"classes: {', '.join(domains.classes)}", f"run: {run.path}"]
