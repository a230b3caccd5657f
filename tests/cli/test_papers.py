"""`daod analyze` and `daod reproduce`, on synthetic datasets in the benchmarks' layouts."""

import json

import pytest
from click.testing import CliRunner
from daod_cli import main

import daod
from daod.api.experiments import load_experiments
from daod.engine.trainer import Trainer
from daod.pipelines.run_directory import RunDirectory
from tests import support
from tests.data import exports

TINY_SETTINGS = {"model": "tiny-fpn", "size": 48, "steps": 1, "shift": support.TINY_SHIFT}


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    data_root = support.write_test_scenes(tmp_path_factory.mktemp("benchmarks"))

    def build_scenes(prefix, name="car"):
        return [
            exports.Scene(f"{prefix}{index}", 64, 48, ((name, 4, 6, 40, 38),)) for index in range(2)
        ]

    exports.write_voc(data_root / "sim10k" / "VOC2012", {"train": build_scenes("s")})
    exports.write_kitti(data_root / "kitti", {"training": build_scenes("0", "Car")})
    exports.write_voc(
        data_root / "VOCdevkit" / "VOC2007",
        {"trainval": build_scenes("a"), "test": build_scenes("b")},
    )
    exports.write_voc(data_root / "VOCdevkit" / "VOC2012", {"trainval": build_scenes("c")})
    for name in ("clipart", "watercolor", "comic"):
        exports.write_voc(
            data_root / name,
            {"train": build_scenes(name), "test": build_scenes(name.upper() + "_")},
        )
    return data_root


def test_reproduce_lists_tables_with_complete_published_metrics():
    tables = load_experiments().tables
    table_names = [
        line.split()[0] for line in CliRunner().invoke(main, "reproduce").stdout.splitlines()
    ]
    assert table_names == list(tables)
    assert len(tables) == 13
    for table in tables.values():
        metrics = [name for column in table.columns for name in column.metrics]
        for published in filter(None, table.published.values()):
            assert len(published) == len(metrics)
            if len(metrics) > 2:  # a typo in a per-class AP would change the mean
                assert sum(published[:-1]) / len(metrics[:-1]) == pytest.approx(
                    published[-1], abs=0.2
                )


@pytest.mark.parametrize("name", load_experiments().tables)
def test_reproduce_runs_table_and_reuses_its_runs(data_root, name, monkeypatch, capsys):
    settings = {"out": data_root / "runs", "data_root": data_root, **TINY_SETTINGS}
    metrics = daod.reproduce(name, quiet=True, **settings)[name]
    table = load_experiments().tables[name]
    assert list(metrics) == list(table.published)
    assert all(len(row) >= len(table.columns) for row in metrics.values())
    assert (data_root / "runs" / f"{name}.png").exists()

    monkeypatch.delattr(Trainer, "step")
    assert daod.reproduce(name, rows=["source"], **settings) == {name: metrics}
    stdout = capsys.readouterr().out
    assert all(f"({metric})" in stdout for metric in table.published["source"])


def test_reproduce_on_custom_data_omits_published_metrics(data_root, tmp_path):
    command = "reproduce daf-table-3 --row img --src cityscapes --tgt foggy --classes car"
    command += f" --model tiny-fpn --size 48 --steps 1 --data-root {data_root} --out {tmp_path}"
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert "preset fast" in result.stdout or "preset accurate" in result.stdout
    assert "36.6" not in result.stdout
    assert list(json.loads((tmp_path / "daf-table-3.json").read_text())["img"]) == ["mAP"]


def test_reproduce_artistic_tables_adapt_on_test_images_with_any_preset(data_root, tmp_path):
    settings = {"preset": "fast", "out": tmp_path, "data_root": data_root, **TINY_SETTINGS}
    daod.reproduce("divmatch-table-1", rows=["img"], quiet=True, **settings)
    [run] = (path.parent for path in tmp_path.glob("*/config.toml"))
    protocol = daod.evaluate(run, quiet=True).protocol
    assert protocol.endswith("clipart:test, 2 images; 2 of 2 are adaptation images (--tgt)")


def test_reproduce_rows_differ_only_in_method(data_root, tmp_path):
    settings = {"preset": "accurate", "out": tmp_path, "data_root": data_root, **TINY_SETTINGS}
    daod.reproduce("daf-table-1", rows=["source", "img"], quiet=True, **settings)
    first, second = (
        RunDirectory(path.parent).read_config() for path in tmp_path.glob("*/config.toml")
    )
    assert (first.augment, first.ema, first.batch) == (second.augment, second.ema, second.batch)


def test_reproduce_validates_settings_before_training(data_root, tmp_path):
    for name in ("VOCdevkit", "watercolor"):
        (tmp_path / name).symlink_to(data_root / name)
    with pytest.raises(daod.UserError, match="benchmark comic"):
        daod.reproduce(
            "divmatch-table-2", out=tmp_path / "runs", data_root=tmp_path, **TINY_SETTINGS
        )
    settings = {"out": tmp_path / "runs", "data_root": data_root, **TINY_SETTINGS}
    with pytest.raises(daod.UserError, match="Unknown table"):
        daod.reproduce(["daf-table-1", "daf-tabel-2"], **settings)
    with pytest.raises(daod.UserError, match=r"Did you mean 'adapt\.reversal'"):
        daod.reproduce("daf-table-1", adapt={"revresal": 1}, **settings)
    assert not (tmp_path / "runs").exists()


def test_analyze_ranks_trained_detector_above_untrained(data_root, tmp_path):
    untrained, trained = (
        str(
            support.train_tiny_run(
                data_root, tmp_path / name, method="source", steps=steps, size=96
            )
        )
        for name, steps in (("$untrained_", 1), ("trained", 150))
    )
    results = daod.analyze([untrained, trained], "cityscapes:train", sizes=[32, 96], quiet=True)
    for study, metric in (
        ("errors-daf", "correct"),
        ("stages", "best overlap"),
        ("stages", "accuracy"),
    ):
        assert results[study][trained][metric] > results[study][untrained][metric]
    ap50 = daod.evaluate(trained, "cityscapes:train", quiet=True).ap50
    scale = results["scale"][trained]
    assert results["ap"][trained]["mAP"] == ap50 == scale["96 px"] > scale["32 px"]
    assert len(list((tmp_path / "$untrained_" / "analysis").glob("*.png"))) == len(results)
