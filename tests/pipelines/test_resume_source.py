"""A run that started with duplicate boxes in its source resumes with them."""

from daod.data import open_dataset
from daod.pipelines.config_resolution import finalize_config_for_run, resolve_config
from tests.data import exports
from tests.data.formats.test_readers import CAR


def test_resume_keeps_duplicate_source_boxes(tmp_path):
    exports.write_yolo(tmp_path, {"train": [CAR._replace(objects=CAR.objects * 2)]})
    stored = open_dataset(f"{tmp_path},duplicates=keep", role="train").compute_fingerprint()
    settings = {"src": [str(tmp_path)], "method": "source", "model": "tiny-fpn", "device": "cpu"}
    resolved = resolve_config(settings, None)
    sources = [
        finalize_config_for_run(resolved, fingerprint)[1].datasets["src"]
        for fingerprint in (None, stored, "other data")
    ]
    assert [len(source.boxes) for source in sources] == [1, 2, 1]
