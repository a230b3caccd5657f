"""The resident memory of `daod predict` over a long video, with the annotated video written.

python -m benchmarks.video_memory [--frames 10000]
"""

import tempfile
import threading
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

import daod
from benchmarks.measure import read_status_bytes
from daod.data.video import Frame
from daod.detector import MODELS, build_detector
from daod.detector.serialization import save_detector
from daod.inference.video import open_video_writer


def write_moving_noise(file, frame_count):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    pixels = pixels.repeat(8, 0).repeat(8, 1)
    with open_video_writer(file) as write_frame:
        for number in range(frame_count):
            image = Image.fromarray(np.roll(pixels, number, 1))
            write_frame(Frame(number, number / 25, 1 / 25, image))


def sample_memory(output_directory, samples, is_finished):
    """Append the number of frames written and the resident bytes, until `is_finished` is set."""
    while not is_finished.wait(1):
        for file in output_directory.glob(".predict/pending/results/video_detections/*"):
            with file.open("rb") as lines:
                samples.append((sum(1 for _ in lines), read_status_bytes("VmRSS")))


@click.command(help=__doc__)
@click.option("--frames", "frame_count", default=10_000)
def main(frame_count):
    torch.manual_seed(0)
    config = MODELS["tiny-fpn"].with_overrides({"size": 32, "rpn": {"test_proposals": 8}})
    with tempfile.TemporaryDirectory() as name:
        video, model, out = (Path(name, x) for x in ("clip.mp4", "model.safetensors", "out"))
        save_detector(build_detector(config, ["object"]), model)
        write_moving_noise(video, frame_count)
        samples, is_finished = [], threading.Event()
        sampler = threading.Thread(target=sample_memory, args=(out, samples, is_finished))
        sampler.start()
        try:
            summary = daod.predict(model, video, out=out, threshold=0, max_detections=2, quiet=True)
        finally:
            is_finished.set()
            sampler.join()
    print(f"{summary.frames} frames of 128x96, {summary.boxes} boxes")
    for target_count in np.linspace(0.1, 1, 4) * frame_count:
        count, resident_bytes = min(samples, key=lambda sample: abs(sample[0] - target_count))
        print(f"after {count:6} frames: {resident_bytes / 1e6:6.1f} MB")
    print(f"peak, with the label file written: {read_status_bytes('VmHWM') / 1e6:6.1f} MB")


if __name__ == "__main__":
    main()
