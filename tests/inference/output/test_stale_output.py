"""Stale results in an output directory are never returned as those of a new prediction."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from daod.utils.errors import UserError
from tests.inference.output.support import run_predict, write_noise_image


def test_resume_rejects_other_images_with_same_names_and_sizes():
    for timestamp, colour in enumerate(("red", "blue")):
        Path(colour).mkdir()
        Image.new("RGB", (60, 40), colour).save(f"{colour}/frame.bmp")
        os.utime(f"{colour}/frame.bmp", (timestamp, timestamp))
    run_predict("red")
    with pytest.raises(UserError, match="images have changed"):
        run_predict("blue", resume=True)


def test_resume_rejects_finished_prediction_without_labels():
    write_noise_image("photos/a.jpg")
    run_predict(format="yolo")
    shutil.rmtree("out/labels")
    with pytest.raises(UserError, match=r"already has data\.yaml"):
        run_predict(format="yolo", resume=True)


def test_predict_rejects_stale_images_directory():
    write_noise_image("photos/a.jpg")
    write_noise_image("photos/b.jpg")
    run_predict(format="yolo", pictures=False)
    shutil.rmtree("out/labels")
    Path("out/data.yaml").unlink()
    with pytest.raises(UserError, match="images directory of an earlier prediction"):
        run_predict("photos/a.jpg", format="yolo")
    assert run_predict("out/images", format="yolo").images == 2
