"""How commands scale with the dataset's size. A tiny model keeps inference from dominating."""

import pytest
import torch

import daod
from benchmarks.measure import USE_LARGE_INPUTS, measure_peak_bytes, measure_seconds
from benchmarks.synthetic_data import write_coco_dataset

BASE_IMAGE_COUNT = 200 if USE_LARGE_INPUTS else 20
TINY_SETTINGS = {"preset": "fast", "model": "tiny-fpn", "size": 64, "quiet": True}
COMMANDS = {
    "inspect": lambda run, data, out: daod.inspect(data, quiet=True),
    "analyze": lambda run, data, out: daod.analyze(run, data, out=out, quiet=True),
    "report": lambda run, data, out: daod.report(run, data, src=data, out=out, quiet=True),
    "shift": lambda run, data, out: daod.shift(
        data, data, out=out, shifters=["colour"], shift={"steps": 1}, **TINY_SETTINGS
    ),
}

pytestmark = pytest.mark.headline


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A run, and three datasets: for warm-up, of the base size, and of ten times that size."""
    directory = tmp_path_factory.mktemp("scaling")
    datasets = [
        str(write_coco_dataset(directory / str(count), count, 256, 128))
        for count in (4, BASE_IMAGE_COUNT, 10 * BASE_IMAGE_COUNT)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("DAOD_CACHE", str(directory / "cache"))
        yield (
            daod.train(
                datasets[0],
                method="source",
                steps=1,
                report=False,
                out=directory / "run",
                **TINY_SETTINGS,
            ),
            datasets,
        )


@pytest.mark.parametrize("command", COMMANDS)
def test_command_scaling(add_note, inputs, tmp_path, command):
    run, datasets = inputs
    peaks = []

    def run_command(index):
        arguments = run, datasets[index], tmp_path / str(index)
        peaks.append(measure_peak_bytes(lambda: COMMANDS[command](*arguments), torch.device("cpu")))

    _, base_seconds, large_seconds = (
        measure_seconds(lambda index=index: run_command(index)) for index in range(3)
    )
    add_note(
        f"{base_seconds:.2f} s and {peaks[1] / 1e6:.0f} MB for {BASE_IMAGE_COUNT}, "
        f"{large_seconds:.2f} s ({large_seconds / base_seconds:.1f}x) "
        f"and {peaks[2] / 1e6:.0f} MB for {10 * BASE_IMAGE_COUNT}"
    )
