import numpy as np
import pytest
from PIL import Image

from daod.data import Kind, open_dataset
from daod.demo.canvas import Camera, Canvas
from daod.demo.scenes import write_scenes
from daod.demo.street import draw_street
from daod.utils.errors import UserError


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    data_root = tmp_path_factory.mktemp("scenes")
    write_scenes(data_root, train=20, val=2)
    return data_root


def read_files(data_root, pattern="**/*.png"):
    return {path.relative_to(data_root): path.read_bytes() for path in data_root.glob(pattern)}


def test_write_scenes_gives_clear_and_foggy_datasets_equal_boxes(data_root):
    clear = open_dataset("cityscapes", role="train", data_root=data_root)
    foggy = open_dataset("foggy", role="train", data_root=data_root)
    assert (len(clear), len(open_dataset("foggy", role="val", data_root=data_root))) == (20, 2)
    assert all(path.endswith("beta_0.02.png") for path in foggy.paths)
    np.testing.assert_array_equal(clear.boxes, foggy.boxes)
    assert {clear.classes[label] for label in clear.labels} == {"car", "person", "bus"}
    assert (clear.kinds == Kind.OBJECT).all()
    long_sides = (clear.boxes[:, 2:] - clear.boxes[:, :2]).max(axis=1)
    assert ((long_sides >= 14) & (long_sides <= 70)).mean() > 0.9


def test_write_scenes_applies_scattering_model(data_root):
    scene = draw_street(np.random.default_rng([0, 1, 0]), 256, 128)  # the first val scene
    for beta in (0.005, 0.01, 0.02):
        (path,) = data_root.glob(f"*/*_foggy/val/*/*_000000_leftImg8bit_foggy_beta_{beta}.png")
        foggy = np.asarray(Image.open(path)) / 255
        atmospheric_light = foggy[scene.depth.argmax() // 256, scene.depth.argmax() % 256]
        transmission = np.exp(-beta * scene.depth)[..., None]
        np.testing.assert_allclose(
            foggy,
            scene.image * transmission + atmospheric_light * (1 - transmission),
            atol=1.1 / 255,
        )


def test_draw_street_places_objects_at_low_transmission():
    for seed in range(10):
        scene = draw_street(np.random.default_rng(seed), 256, 128)
        transmission = np.exp(-0.02 * scene.depth[scene.instance_ids >= 1000])
        assert 0.13 < transmission.min() < transmission.max() < 0.5


def test_canvas_renders_depth_and_occlusion():
    canvas = Canvas(Camera(width=40, height=20, focal_length=100, x=0, y=1, cx=20, cy=0))
    canvas.draw_xz_rect((-100, 100), 0, (1, 1000), (0, 0, 0))
    canvas.instance_id = 26000
    canvas.draw_xy_rect((-0.5, 0.5), (0, 0.5), 10, (1, 0, 0))  # columns 15 to 25, rows 5 to 10
    image, depth, instance_ids = canvas.render_scene()
    np.testing.assert_allclose(depth[1:, 0], 100 / np.arange(1, 20), rtol=1e-5)
    assert np.argwhere(instance_ids)[[0, -1]].tolist() == [[5, 15], [10, 25]]
    assert (depth[instance_ids == 26000] == 10).all()
    assert image[7, 20].tolist() == [1, 0, 0]


def test_write_scenes_depends_on_seed_but_not_on_counts(data_root, tmp_path):
    write_scenes(tmp_path, train=3, val=2, seed=1)
    other_seed_files = read_files(tmp_path)
    write_scenes(tmp_path, train=1, val=2)
    same_seed_files = read_files(tmp_path)
    assert len(same_seed_files) == 3 * 5  # 3 scenes of 5 files: the earlier ones are deleted
    assert same_seed_files.items() <= read_files(data_root).items()
    assert not same_seed_files.items() & other_seed_files.items()
    assert len(set(same_seed_files.values())) == len(same_seed_files)


def test_write_scenes_applies_size(tmp_path):
    write_scenes(tmp_path, train=1, val=0, size=(101, 75))
    assert {Image.open(path).size for path in tmp_path.rglob("*.png")} == {(101, 75)}


def test_write_scenes_rejects_directory_with_real_data(tmp_path):
    (tmp_path / "cityscapes" / "gtFine" / "train" / "aachen").mkdir(parents=True)
    with pytest.raises(UserError, match="real data"):
        write_scenes(tmp_path, train=1, val=1)
    assert not read_files(tmp_path)
