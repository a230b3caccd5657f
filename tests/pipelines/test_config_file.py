"""Starting a run from another run's config.toml."""

import msgspec
import pytest
import tomli_w

from daod.pipelines.config import resolve_settings
from daod.pipelines.config_file import build_provenance, read_config_overrides
from daod.utils.settings import merge_settings

DATA = {"src": "a", "tgt": "b"}


def write_config(file, overrides, *, has_provenance, edits=None):
    config = resolve_settings(DATA | overrides, gpu=False).with_input_size(256)
    provenance = build_provenance(config, DATA | overrides) if has_provenance else {}
    values = merge_settings(msgspec.to_builtins(config.to_schema()), edits or {})
    file.write_text(tomli_w.dumps(values | provenance))
    return config


def resolve_file(file, **options):
    overrides = merge_settings(read_config_overrides(file, options), options)
    return resolve_settings(overrides, gpu=False).with_input_size(256)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.toml"


both_formats = pytest.mark.parametrize("has_provenance", [True, False], ids=["new", "format_1"])


@both_formats
@pytest.mark.parametrize(
    "overrides",
    [{}, {"preset": "paper"}, {"preset": "paper", "method": "daf"}, {"batch": 8, "ema": 0.3}],
)
def test_config_file_reproduces_config(file, overrides, has_provenance):
    expected = write_config(file, overrides, has_provenance=has_provenance)
    assert resolve_file(file) == expected


@both_formats
def test_overrides_recompute_derived_values(file, has_provenance):
    stored = write_config(file, {}, has_provenance=has_provenance)
    resized = resolve_file(file, size=128)
    assert (resized.max_size, resized.target_size, resized.adapt.resize) == (512, 128, False)
    assert resolve_file(file, batch=8).optimizer.lr == pytest.approx(2 * stored.optimizer.lr)
    assert resolve_file(file, augment="flip").ema == 0
    assert resolve_file(file, model="tiny-fpn").weights == "random"
    assert resolve_file(file, weights="random").adapt.teacher == "r18-fpn"
    assert resolve_file(file, method="source").to_schema().adapt == {}


@both_formats
def test_overrides_keep_edited_value(file, has_provenance):
    write_config(file, {}, has_provenance=has_provenance, edits={"optimizer": {"lr": 0.5}})
    assert resolve_file(file, batch=8).optimizer.lr == 0.5


def test_overrides_keep_explicit_value_equal_to_default(file):
    default = resolve_settings(DATA, gpu=False).optimizer.lr
    write_config(file, {"optimizer": {"lr": default}}, has_provenance=True)
    assert resolve_file(file, batch=8).optimizer.lr == default
