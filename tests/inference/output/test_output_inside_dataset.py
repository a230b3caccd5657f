import pytest

from daod.data import open_dataset
from daod.data.formats.writers import WRITERS
from tests.inference.output.support import run_predict, write_noise_image


@pytest.mark.parametrize("format_name", WRITERS)
def test_predict_output_inside_dataset_keeps_its_fingerprint(format_name):
    write_noise_image("photos/a.jpg")
    write_noise_image("photos/day/b.tif")
    expected = open_dataset("photos", role="all").compute_fingerprint()
    run_predict(out="photos/predictions", format=format_name)
    assert open_dataset("photos", role="all").compute_fingerprint() == expected
