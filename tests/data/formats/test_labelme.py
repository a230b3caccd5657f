"""LabelMe's shapes."""

from itertools import permutations

from daod.data import Kind
from tests.data import exports
from tests.data.exports import write_file, write_random_image
from tests.data.support import CAR, get_error_message, read_box_rows


def write_shapes(root, *shapes):
    write_random_image(root / "a.jpg")
    shapes = [{"label": "car"} | shape for shape in shapes]
    return write_file(root / "a.json", exports.build_labelme_json(CAR) | {"shapes": shapes})


def test_labelme_accepts_any_corner_order(tmp_path):
    corners = [(4, 6), (20, 18), (20, 6), (4, 18)]
    for points in [*permutations(corners[:2]), *permutations(corners[2:]), corners]:
        write_shapes(tmp_path, {"shape_type": "rectangle", "points": points})
        assert read_box_rows(tmp_path) == [("car", Kind.OBJECT, 4, 6, 20, 18)]


def test_labelme_converts_shapes_to_boxes(tmp_path):
    write_shapes(
        tmp_path,
        {"points": [[1, 2], [9, 3], [4, 8]]},
        {"shape_type": "circle", "points": [[10, 10], [13, 14]]},
        {"shape_type": "mask", "points": [[2, 2], [5, 5]], "difficult": True},
        {"shape_type": "polygon", "points": [[1, 1], [3, 1], [2, 4]], "group_id": 0},
        {"shape_type": "polygon", "points": [[7, 7], [9, 7], [8, 9]], "group_id": 0},
        {"shape_type": "point", "points": [[1, 1]]},
        {"label": "__ignore__", "points": [[0, 0], [5, 0], [5, 5]]},
    )
    assert read_box_rows(tmp_path) == [
        ("car", Kind.OBJECT, 1, 2, 9, 8),
        ("car", Kind.OBJECT, 5, 5, 15, 15),
        ("car", Kind.DIFFICULT, 2, 2, 6, 6),
        ("car", Kind.OBJECT, 1, 1, 9, 9),
        ("any", Kind.CROWD, 0, 0, 5, 5),
    ]


def test_labelme_matches_image_by_image_path(tmp_path):
    write_random_image(tmp_path / "images/a.jpg")
    content = {"imageData": "A" * 100_000} | exports.build_labelme_json(CAR)
    write_file(tmp_path / "labels/0001.json", content | {"imagePath": "..\\images\\a.jpg"})
    assert read_box_rows(tmp_path) == [("car", Kind.OBJECT, 4, 6, 20, 18)]


def test_labelme_errors_name_cause(tmp_path):
    file = write_shapes(
        tmp_path, {"shape_type": "circle", "points": [[1, 1]]}, {"shape_type": "star", "points": []}
    )
    assert "shapes[0]: a circle cannot have 1 points" in get_error_message(tmp_path)
    assert "shapes[1]: Unknown shape_type 'star'" in get_error_message(tmp_path)
    assert "Pass its directory" in get_error_message(file)
    write_file(file, f"// comment\n{file.read_text()}")
    assert "a.json:1: this is not valid JSON" in get_error_message(tmp_path)
