"""--time-budget, the default steps of `accurate`, and the plan and remaining time of a run."""

import importlib
import re
import tomllib

import pytest
import torch

import daod
from daod.pipelines import time_budget
from daod.pipelines.config import resolve_settings
from daod.pipelines.config_resolution import compute_accurate_steps, finalize_config, resolve_config
from daod.pipelines.remaining_time import RemainingTimeEstimator
from daod.pipelines.schedule import Calibration, Cost
from daod.pipelines.self_training import TrainStudentStage
from daod.utils.progress import TaskProgress
from tests import support


def build_settings(data_root, **settings):
    data = {"src": "cityscapes", "tgt": "foggy", "data_root": data_root}
    return data | support.TINY | {"steps": None} | settings


def read_settings(run):
    return tomllib.loads((run / "config.toml").read_text())


def build_config(model="tiny-fpn"):
    return resolve_settings({"src": "unused", "method": "source", "model": model}, gpu=False)


@pytest.fixture
def mock_slow_steps(monkeypatch):
    """The probe reports 100 seconds per step, so that the real elapsed time is negligible."""
    monkeypatch.setattr(time_budget, "measure_step_seconds", lambda *_: 100.0)


@pytest.fixture
def planned_configs(monkeypatch):
    """The configs that `daod.train` would train with."""
    configs = []
    module = importlib.import_module("daod.api.train")
    monkeypatch.setattr(module, "run_pipeline", lambda _, x, **__: configs.append(x.config))
    return configs


@pytest.mark.usefixtures("mock_slow_steps")
def test_budget_overrides_config_file_and_is_not_resolved_again_on_resume(data_root, tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text("steps = 3\n")
    settings = {"method": "source", "steps": None, "config": file, "resume": True}
    run = support.train_tiny_run(data_root, tmp_path / "run", time_budget=22, **settings)
    stored = read_settings(run)
    assert stored["steps"] == 12  # 95% of 1,320 seconds
    assert "time_budget" not in str(stored.keys() | stored["explicit"].keys())
    support.train_tiny_run(data_root, run, time_budget=500, **settings)
    support.train_tiny_run(data_root, run, method="source", steps=None, resume=True)
    assert read_settings(run)["steps"] == 12


@pytest.mark.usefixtures("mock_slow_steps")
def test_budget_includes_the_teacher_the_baseline_and_every_round(
    data_root, tmp_path, planned_configs
):
    settings = build_settings(data_root, out=tmp_path, report=False, quiet=True)
    for minutes, resize, student_factor in (10_000, False, 1), (20_000, True, 2):
        daod.train(time_budget=minutes, adapt={"labeller_steps": 2, "resize": resize}, **settings)
        config = planned_configs[-1]
        assert config.adapt.rounds == 2
        total_minutes = config.steps * (2 + 1 + student_factor * (1 + 3)) * 100 / 60
        assert 0.85 * minutes < total_minutes < minutes


@pytest.mark.usefixtures("mock_slow_steps")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time_budget": 5, "steps": 3}, "excludes --steps"),
        ({"time_budget": 0}, "positive number"),
        ({"time_budget": float("nan")}, "positive number"),
        ({"time_budget": "5"}, "positive number"),
        ({"time_budget": 5, "method": "source"}, r"below the 1[789]\.?\d? minutes"),
        ({"time_budget": 500, "method": "dt"}, "daod shift"),
    ],
)
def test_invalid_budget_is_rejected_before_the_run_starts(data_root, tmp_path, settings, message):
    with pytest.raises(daod.UserError, match=message):
        support.train_tiny_run(data_root, tmp_path / "run", **{"steps": None} | settings)
    assert not list(tmp_path.iterdir())


def test_probe_times_every_model_and_keeps_the_random_state(
    data_root, tmp_path, planned_configs, monkeypatch
):
    monkeypatch.setattr(time_budget, "_PROBE_SECONDS_RANGE", (0, 0))
    state = torch.get_rng_state()
    daod.train(**build_settings(data_root, out=tmp_path, report=False, quiet=True, time_budget=600))
    assert torch.equal(torch.get_rng_state(), state)
    assert time_budget.MIN_STEPS < planned_configs[0].steps < time_budget.MAX_STEPS


@pytest.mark.parametrize(
    ("image_count", "class_count", "expected"),
    [(2975, 8, 25_000), (100_000, 80, 25_000), (564, 1, 5640), (50, 1, 2500), (50, 20, 12_000)],
)
def test_accurate_steps_follow_the_data(image_count, class_count, expected):
    assert compute_accurate_steps(image_count, class_count) == expected


def test_accurate_steps_are_derived_only_for_self_training_without_explicit_steps(data_root):
    def resolve_steps(**settings):
        resolved = resolve_config(build_settings(data_root, preset="accurate", **settings), None)
        config, domains = finalize_config(resolved)
        return config.steps, len(domains.classes)

    steps, class_count = resolve_steps()
    assert steps == 2000 + 500 * class_count
    assert resolve_steps(steps=7)[0] == 7
    assert resolve_steps(method="source")[0] == 25_000


def test_remaining_time_spans_stages_and_omits_resumed_steps():
    config, estimator = build_config(), RemainingTimeEstimator(Calibration())
    later_costs = [Cost(10, 3.0), Cost(50, 2.0, config, is_training=True)]
    estimator.start_stage([Cost(100, 1.0, config, is_training=True)], later_costs)
    assert estimator.estimate_seconds(TaskProgress("step", 61, 30.0, 0.0)) is None  # the warm-up
    seconds = estimator.estimate_seconds(TaskProgress("step", 71, 35.0, 0.0))
    assert seconds == pytest.approx(0.5 * (29 + 30 + 100))

    estimator.start_stage(later_costs[:1], later_costs[1:])
    assert estimator.estimate_seconds(TaskProgress("image", 1, 9.0, 81.0)) == pytest.approx(81 + 50)
    estimator.start_stage(None, later_costs)
    assert estimator.estimate_seconds(TaskProgress("step", 5, 1.0, 1.0)) is None


def test_calibration_prefers_the_measurement_of_the_same_model():
    tiny, resnet, calibration = build_config(), build_config("r18-fpn"), Calibration()
    calibration.add_measurement(tiny, 4.0, 1.0)
    calibration.add_measurement(resnet, 2.0, 2.0)
    seconds = [calibration.estimate_seconds([Cost(1, 1.0, x)]) for x in (tiny, resnet, None)]
    assert seconds == [4.0, 1.0, 2.0]


def test_plan_numbers_top_level_stages_and_marks_complete_and_skipped_ones(
    data_root, tmp_path, capsys, monkeypatch
):
    def interrupt_stage(*_):
        raise KeyboardInterrupt

    settings = build_settings(data_root, steps=3, adapt={"rounds": 2}, out=tmp_path, report=False)
    with monkeypatch.context() as patch:
        patch.setattr(TrainStudentStage, "run_stage", interrupt_stage)
        with pytest.raises(KeyboardInterrupt):
            daod.train(**settings)
    stdout, stderr = capsys.readouterr()
    plan = re.findall(r"^  (\d)\. (.*)$", stdout, re.MULTILINE)
    assert stdout.count("Plan:") == 1
    assert "for 9 steps more" in plan[-2][1]
    assert re.findall(rf"^Stage (\d)/{len(plan)}: (.*)$", stdout, re.MULTILINE) == plan[:-2]
    assert re.search(r"step 3/3  \d+:\d\d:\d\d left in total", stderr)

    monkeypatch.setattr("daod.pipelines.self_training.is_another_round_needed", lambda *_: False)
    daod.train(resume=True, **settings)
    stdout = capsys.readouterr().out
    assert stdout.count("(complete)") == len(plan) - 3
    assert "Stage 1/" not in stdout
    assert f"Stage {len(plan) - 1}/{len(plan)}: skipped" in stdout
