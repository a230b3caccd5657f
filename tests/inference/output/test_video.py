"""Videos as the input of `daod predict`, and as a dataset."""

import json
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import daod
from daod.data import open_dataset, read_image
from daod.data.video import read_frames, sample_frames
from daod.inference.output import detection
from daod.utils.errors import UserError
from tests.inference.output.support import read_results, run_predict, write_noise_image


def write_video(name, count=6, size=(64, 48), *, codec="libx264", times=None, **options):
    """Write frames whose brightness is 4 times their number, with a white top left corner."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with av.open(name, "w", options=options.get("container", {})) as container:
        stream = container.add_stream(codec, 25, options=options.get("encoder", {}))
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = "yuv444p" if size[0] % 2 else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if "rotation" in options:
            stream.set_display_rotation(options["rotation"], hflip=options.get("hflip", False))
        for number in range(count):
            pixels = np.full((size[1], size[0], 3), 4 * number, np.uint8)
            pixels[:12, :12] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(name)


def read_records(name, out="out"):
    lines = Path(out, "video_detections", f"{name}.jsonl").read_text("utf-8").splitlines()
    return list(map(json.loads, lines))


def decode_video(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def test_frames_get_the_detections_of_the_same_images(model):
    write_video("photos/clip.mp4", 10)
    write_noise_image("photos/z.jpg")
    summary = run_predict()
    assert (summary.images, summary.frames, summary.boxes) == (1, 10, 33)
    detector = daod.load(model)
    for frame, record in zip(
        decode_video("photos/clip.mp4"), read_records("clip.mp4"), strict=True
    ):
        [expected] = detector.predict(frame.to_image())
        np.testing.assert_allclose(record["scores"], expected["scores"][:3], atol=1e-5)
        assert record["time"] == pytest.approx(frame.time)
        assert record["names"] == [detector.classes[label] for label in record["labels"]]
    images = json.loads(Path("out/annotations.json").read_text())["images"]
    assert [image["file_name"] for image in images[:2]] == ["z.jpg", "clip.mp4/000000.jpg"]
    assert len(decode_video("out/pictures/clip.mp4")) == 10


def test_yolo_output_is_a_dataset_of_frames():
    run_predict(write_video("clip.avi", codec="mpeg4"), format="yolo", pictures=False)
    dataset = open_dataset("out", role="all")
    assert (len(dataset), len(dataset.boxes)) == (6, 18)
    assert not Path("out/pictures").exists()


def test_variable_frame_rate_and_odd_size_are_preserved():
    times = [0, 10, 500, 530, 2000, 2040]
    run_predict(write_video("clip.mkv", size=(63, 47), times=times))
    records, frames = read_records("clip.mkv"), decode_video("out/pictures/clip.mkv.mp4")
    assert [round(1000 * record["time"]) for record in records] == times
    assert [round(1000 * frame.time) for frame in frames] == times
    assert (records[0]["width"], records[0]["height"]) == (63, 47)
    assert (frames[0].width, frames[0].height) == (64, 48)


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_display_matrix_is_applied(rotation, hflip):
    path = write_video("clip.mov", 2, rotation=rotation, hflip=hflip)
    expected = np.rot90(decode_video(path)[0].to_ndarray(format="rgb24"), rotation // 90)
    [first, _] = read_frames(path)
    np.testing.assert_array_equal(first.image, expected[:, ::-1] if hflip else expected)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_truncated_video_is_used_with_a_warning(name, caplog):
    container = {"movflags": "faststart"} if name.endswith(".mp4") else {}
    path = write_video(name, 40, container=container, encoder={"g": "1"})
    assert len(list(read_frames(path))) == 40
    assert not caplog.text
    os.truncate(path, path.stat().st_size * 3 // 4)
    assert 0 < run_predict(name, pictures=False).frames < 40
    assert caplog.text.count("truncated or corrupt") == 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_empty_file_and_playlists_are_not_read(text):
    write_video("other.mp4")
    Path("clip.mp4").write_text(text)
    with pytest.raises(UserError, match=r"clip\.mp4: cannot read the video"):
        run_predict("clip.mp4")
    with pytest.raises(UserError, match=r"clip\.mp4: cannot read the video"):
        open_dataset("clip.mp4", role="train")


def test_resume_keeps_finished_videos(monkeypatch):
    for name in "ab":
        write_video(f"photos/{name}.mp4")
    run_predict(out="expected")
    started_names, predict_video = [], detection.predict_video

    def interrupt_second_video(detector, path, **options):
        started_names.append(path.name)
        for result in predict_video(detector, path, **options):
            yield result
            if len(started_names) == 2:
                raise KeyboardInterrupt

    monkeypatch.setattr(detection, "predict_video", interrupt_second_video)
    with pytest.raises(KeyboardInterrupt):
        run_predict()
    assert run_predict(resume=True).frames == 12
    assert started_names == ["a.mp4", "b.mp4", "b.mp4"]
    assert read_results("out") == read_results("expected")


@pytest.mark.parametrize("keyframe_interval", [1, 4, 250])
def test_sampled_frames_are_evenly_spaced(keyframe_interval):
    encoder = {"g": str(keyframe_interval), "sc_threshold": "0"}
    samples = list(sample_frames(write_video("clip.mp4", 60, encoder=encoder), 5))
    np.testing.assert_allclose([number for number, _ in samples], [6, 18, 30, 42, 54], atol=2)
    for number, image in samples:
        assert image.getpixel((40, 40))[0] == pytest.approx(4 * number, abs=3)


def test_dataset_of_videos_writes_only_to_the_cache():
    paths = [write_video(f"footage/{name}/clip.mp4", 20) for name in ("day", "night")]
    dataset = open_dataset("footage,frames=7", role="train", labels=False)
    assert (len(dataset), dataset.format, dataset.labelled) == (7, "video", False)
    assert dataset.ids[0] == "day/clip.mp4/00000003"
    assert read_image(dataset[0].path).size == (64, 48)
    assert sorted(path for path in Path("footage").rglob("*") if path.is_file()) == paths
    assert open_dataset(dataset.spec, role="train").paths == dataset.paths
    assert len(open_dataset(paths[0], role="train")) == 20
    write_video(paths[0], 3)
    assert len(open_dataset(paths[0], role="train")) == 3
    with pytest.raises(UserError, match="frames=0"):
        open_dataset("footage,frames=0", role="train")

    Image.new("RGB", (8, 8)).save("footage/a.png")
    assert "format=video" in open_dataset("footage", role="train").notes[0]


def test_size_and_tile_options_reach_frames():
    write_video("clip.mp4", 1, size=(128, 64))
    results = []
    for index, options in enumerate([{}, {"size": 96}, {"tile": 48}]):
        run_predict("clip.mp4", f"out{index}", pictures=False, **options)
        results.append(str(read_records("clip.mp4", f"out{index}")))
    assert len(set(results)) == 3
    with pytest.raises(UserError, match="--size is 0"):
        run_predict("clip.mp4", size=0)
