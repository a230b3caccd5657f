"""The papers' experiments, as experiments.toml describes them. This does not import torch."""

import functools
from importlib import resources
from typing import Any

import msgspec

from daod.utils.settings import Settings


class Column(Settings, frozen=True, kw_only=True):
    pair: str
    metrics: tuple[str, ...] = ()  # the study's metrics to show; by default all
    scale: float | None = None  # the target's image size over the source's


class Table(Settings, frozen=True, kw_only=True):
    title: str
    study: str = "ap"
    paper_overrides: dict[str, Any] = {}  # noqa: RUF012
    columns: tuple[Column, ...]
    published: dict[str, tuple[float, ...]]  # its keys are the table's rows


class Experiments(Settings, frozen=True, kw_only=True):
    pairs: dict[str, dict[str, Any]]
    rows: dict[str, dict[str, Any]]
    tables: dict[str, Table]


@functools.cache
def load_experiments() -> Experiments:
    text = resources.files("daod.api").joinpath("experiments.toml").read_bytes()
    return msgspec.toml.decode(text, type=Experiments)
