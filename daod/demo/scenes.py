"""A synthetic street dataset in the directory layout of Cityscapes and Foggy Cityscapes."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from daod.demo.canvas import Scene
from daod.demo.street import draw_street
from daod.utils.errors import UserError

_FOG_BETAS = (0.005, 0.01, 0.02)  # Foggy Cityscapes' attenuation coefficients, per metre
_CITY = "synthetic"
_SUBDIRECTORIES = ("leftImg8bit", "gtFine", "leftImg8bit_foggy")


def write_scenes(
    root: Path, *, train: int, val: int, seed: int = 0, size: tuple[int, int] = (256, 128)
) -> None:
    """Write clear and foggy scenes to `root / "cityscapes"`, replacing earlier synthetic scenes.

    A scene depends only on `seed`, its split and its index, so `train` does not affect the
    validation scenes.

    Args:
        train: the number of training scenes.
        val: the number of validation scenes.
        size: the image (width, height).

    Raises:
        UserError: if the directory contains real Cityscapes data.
    """
    dataset_directory = root / "cityscapes"
    city_directories = [
        city
        for name in _SUBDIRECTORIES
        for city in dataset_directory.glob(f"{name}/*/*")
        if city.is_dir()
    ]
    if any(city.name != _CITY for city in city_directories):
        raise UserError(
            f"{dataset_directory} contains real data, which must not be mixed with synthetic "
            "scenes. Choose another directory with --out."
        )
    for city in city_directories:
        shutil.rmtree(city)

    for split_index, (split, scene_count) in enumerate({"train": train, "val": val}.items()):
        clear_directory, label_directory, foggy_directory = (
            dataset_directory / name / split / _CITY for name in _SUBDIRECTORIES
        )
        for directory in (clear_directory, label_directory, foggy_directory):
            directory.mkdir(parents=True, exist_ok=True)
        for scene_index in range(scene_count):
            rng = np.random.default_rng([seed, split_index, scene_index])
            scene = draw_street(rng, *size)
            atmospheric_light = rng.uniform(0.75, 0.9)
            stem = f"{_CITY}_{split_index:06d}_{scene_index:06d}"
            _save_png(_to_uint8(scene.image), clear_directory / f"{stem}_leftImg8bit.png")
            _save_png(scene.instance_ids, label_directory / f"{stem}_gtFine_instanceIds.png")
            for beta in _FOG_BETAS:
                name = f"{stem}_leftImg8bit_foggy_beta_{beta}.png"
                foggy_image = add_fog(scene, beta, atmospheric_light)
                _save_png(_to_uint8(foggy_image), foggy_directory / name)


def add_fog(scene: Scene, beta: float, atmospheric_light: float) -> np.ndarray:
    """Apply the atmospheric scattering model I = J t + A (1 - t), with t = exp(-beta * depth)."""
    transmission = np.exp(-beta * scene.depth)[..., None]
    return scene.image * transmission + atmospheric_light * (1 - transmission)


def _to_uint8(image: np.ndarray) -> np.ndarray:
    return (255 * image).round().astype(np.uint8)


def _save_png(pixels: np.ndarray, path: Path) -> None:
    Image.fromarray(pixels).save(path, compress_level=1)
