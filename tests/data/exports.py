"""Small datasets, written as each labelling tool exports them.

A dataset is `{split: [Scene, ...]}`. Each function of `EXPORTS` writes one below a directory.
"""

import json
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

CLASSES = ("car", "traffic light", "vélo")


class Scene(NamedTuple):
    name: str
    width: int
    height: int
    objects: tuple  # of (class, x1, y1, x2, y2) in continuous pixels


def generate_splits(seed, names=None):
    """Return random scenes by split. The second scene of each split has no objects."""
    rng = np.random.default_rng(seed)

    def generate_scene(name, count):
        width, height = rng.integers(20, 60, 2).tolist()
        objects = []
        for _ in range(count):
            x1, x2 = sorted(rng.choice(width // 2 + 1, 2, replace=False) * 2)
            y1, y2 = sorted(rng.choice(height // 2 + 1, 2, replace=False) * 2)
            objects.append((CLASSES[rng.integers(3)], *map(int, (x1, y1, x2, y2))))
        return Scene(name, width, height, tuple(objects))

    names = names or {"train": ("t0", "t1", "t2"), "val": ("v0", "v1")}
    return {
        split: [
            generate_scene(name, 0 if i == 1 else rng.integers(2, 5))
            for i, name in enumerate(stems)
        ]
        for split, stems in names.items()
    }


def get_scenes(dataset):
    """Convert `dataset` back to scenes, for comparison with those that were written."""
    return [
        Scene(
            record.path.stem,
            record.width,
            record.height,
            tuple(
                (dataset.classes[label], *box)
                for label, box in zip(record.labels, record.boxes.round(3).tolist(), strict=True)
            ),
        )
        for record in dataset
    ]


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text, indent=1), "utf-8")
    return path


def write_random_image(path, width=40, height=30, **options):
    """Write an image seeded by its path, so that no two images are identical."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path).encode()))
    Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(path, **options)
    return path


def write_scene_images(directory, scenes, suffix=".jpg"):
    for scene in scenes:
        write_random_image(directory / f"{scene.name}{suffix}", scene.width, scene.height)


def build_voc_xml(scene, extra=""):
    objects = "".join(
        f"  <object>\n    <name>{escape(name)}</name>{extra}\n    <bndbox><xmin>{x1 + 1}</xmin>"
        f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n  </object>\n"
        for name, x1, y1, x2, y2 in scene.objects
    )
    return (
        f'<?xml version="1.0"?>\n<annotation>\n  <filename>{escape(scene.name)}.jpg</filename>\n'
        f"  <size><width>{scene.width}</width><height>{scene.height}</height></size>\n"
        f"{objects}</annotation>\n"
    )


def build_coco_json(scenes, prefix="", ids=(7, 3, 12)):
    category_ids = dict(zip(CLASSES, ids, strict=True))
    images = [
        {
            "id": 100 - i,
            "file_name": f"{prefix}{scene.name}.jpg",
            "width": scene.width,
            "height": scene.height,
        }
        for i, scene in enumerate(scenes)
    ]
    boxes = [
        {"image_id": 100 - i, "category_id": category_ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for i, scene in enumerate(scenes)
        for name, x1, y1, x2, y2 in scene.objects
    ]
    return {
        "images": images,
        "annotations": [box | {"id": i + 1, "iscrowd": 0} for i, box in enumerate(boxes)],
        "categories": [{"id": i, "name": name} for name, i in category_ids.items()],
    }


def build_yolo_rows(scene, polygons=False):
    rows = []
    for name, *box in scene.objects:
        x1, y1, x2, y2 = np.divide(box, [scene.width, scene.height] * 2)
        center_x = (x1 + x2) / 2
        values = (center_x, (y1 + y2) / 2, x2 - x1, y2 - y1)
        values = (x1, y2, center_x, y1, x2, y2) if polygons else values
        rows.append(" ".join([str(CLASSES.index(name)), *(f"{v:.8f}" for v in values)]) + "\n")
    return "".join(rows)


def build_kitti_rows(scene):
    return "".join(
        f"{name} 0.00 0 -1.5 {x1:.2f} {y1:.2f} {x2:.2f} {y2:.2f} 1.6 1.8 3.6 -16.5 2.3 58.4 1.5\n"
        for name, x1, y1, x2, y2 in scene.objects
    )


def build_bdd_frame(scene, **attributes):
    labels = [
        {"category": name, "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1}}
        for name, x1, y1, x2, y2 in scene.objects
    ]
    frame = {"name": f"{scene.name}.jpg", "attributes": {"timeofday": "daytime", **attributes}}
    return frame | ({"labels": [*labels, {"category": "lane", "poly2d": []}]} if labels else {})


def write_voc(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / "JPEGImages", scenes)
        for scene in scenes:
            write_file(root / "Annotations" / f"{scene.name}.xml", build_voc_xml(scene))
        lists = root / "ImageSets" / "Main"
        write_file(lists / f"{split}.txt", "".join(f"{scene.name}\n" for scene in scenes))
        write_file(lists / f"car_{split}.txt", "".join(f"{scene.name} -1\n" for scene in scenes))
        write_scene_images(root / "SegmentationClass", scenes[:1], ".png")


def write_voc_beside(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split, scenes)
        for scene in scenes:
            write_file(root / split / f"{scene.name}.xml", build_voc_xml(scene))


def write_voc_nested(root, splits):
    for split, scenes in splits.items():
        for camera, scene in enumerate(scenes):
            write_scene_images(root / "images" / split / f"camera {camera}", [scene])
            directory = root / "annotations" / split / f"camera {camera}"
            write_file(directory / f"{scene.name}.xml", build_voc_xml(scene))


def write_coco(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / f"{split}2017", scenes)
        write_file(root / "annotations" / f"instances_{split}2017.json", build_coco_json(scenes))
        write_file(root / "annotations" / f"captions_{split}2017.json", {"images": []})


def write_coco_cvat(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / "images" / split.title(), scenes)
        write_file(
            root / "annotations" / f"instances_{split.title()}.json", build_coco_json(scenes)
        )


def write_coco_roboflow(root, splits):
    for split, scenes in splits.items():
        directory = root / split.replace("val", "valid")
        content = build_coco_json(scenes, ids=(1, 2, 3))
        children = [category | {"supercategory": "things"} for category in content["categories"]]
        content["categories"] = [{"id": 0, "name": "things", "supercategory": "none"}, *children]
        write_scene_images(directory, scenes)
        write_file(directory / "_annotations.coco.json", content)


def write_coco_label_studio(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split / "images", scenes)
        content = build_coco_json(scenes, "..\\..\\label-studio\\media\\upload\\4\\", ids=(0, 1, 2))
        write_file(root / split / "result.json", content)


def _write_yolo_files(images, labels, scenes, polygons=False):
    write_scene_images(images, scenes)
    for scene in scenes:
        write_file(labels / f"{scene.name}.txt", build_yolo_rows(scene, polygons))


def write_yolo(root, splits):
    for split, scenes in splits.items():
        _write_yolo_files(root / "images" / split, root / "labels" / split, scenes)
        write_file(root / "labels" / split / "classes.txt", "stray\nnames\n")
    paths = "".join(f"{split}: images/{split}\n" for split in splits)
    names = "".join(f"  {i}: {name}\n" for i, name in reversed(list(enumerate(CLASSES))))
    write_file(root / "data.yaml", f"path: /content/elsewhere\n{paths}test:\nnames:\n{names}")


def write_yolo_roboflow(root, splits):
    paths = ""
    for split, scenes in splits.items():
        directory = root / split.replace("val", "valid")
        _write_yolo_files(directory / "images", directory / "labels", scenes, polygons=True)
        paths += f"{split}: ../{directory.name}/images\n"
    write_file(root / "README.roboflow.txt", "Exported.\n")
    write_file(root / "data.yaml", f"{paths}\nnc: 3\nnames: {list(CLASSES)}\n")


def write_yolo_darknet(root, splits):
    entries = "classes = 3\nnames = data/obj.names\n"
    for split, scenes in splits.items():
        directory = root / f"obj_{split}_data"
        _write_yolo_files(directory, directory, scenes)
        write_file(
            root / f"{split}.txt",
            "".join(f"data/{directory.name}/{scene.name}.jpg\n" for scene in scenes),
        )
        entries += f"{split.replace('val', 'valid')} = data/{split}.txt\n"
    write_file(root / "obj.names", "\n".join(CLASSES))
    write_file(root / "obj.data", entries)


def write_yolo_labelimg(root, splits):
    for split, scenes in splits.items():
        _write_yolo_files(root / split, root / split, scenes)
        write_file(root / split / "classes.txt", "\n".join(CLASSES))


def write_kitti(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split / "image_2", scenes, ".png")
        write_scene_images(root / split / "image_3", scenes, ".png")
        for scene in scenes:
            write_file(root / split / "label_2" / f"{scene.name}.txt", build_kitti_rows(scene))
            write_file(root / split / "calib" / f"{scene.name}.txt", "P0: " + "1.0 " * 12)


def write_bdd(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / "images" / "100k" / split, scenes)
        write_file(
            root / "labels" / "det_20" / f"det_{split}.json", list(map(build_bdd_frame, scenes))
        )


def write_bdd_per_image(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / "images" / "100k" / split, scenes)
        for scene in scenes:
            frames = [{"timestamp": 10000, "objects": build_bdd_frame(scene).get("labels", [])}]
            content = {"name": scene.name, "frames": frames, "attributes": {"scene": "highway"}}
            write_file(root / "labels" / "100k" / split / f"{scene.name}.json", content)


def _build_cvat_images(scenes):
    return "".join(
        f"<image name={quoteattr(scene.name + '.jpg')} "
        f'width="{scene.width}" height="{scene.height}">\n'
        + "".join(
            f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
            for name, x1, y1, x2, y2 in scene.objects
        )
        + "</image>\n"
        for scene in scenes
    )


def write_cvat(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split / "images", scenes)
        write_file(
            root / split / "annotations.xml",
            f"<annotations>\n{_build_cvat_images(scenes)}</annotations>",
        )


def write_cvat_project(root, splits):
    entries = ""
    for split, scenes in splits.items():
        subset = split.replace("val", "validation").title()
        write_scene_images(root / "images" / subset, scenes)
        entries += _build_cvat_images(scenes).replace("<image ", f'<image subset="{subset}" ')
    write_file(root / "annotations.xml", f"<annotations>\n{entries}</annotations>")


def write_voc_affixed(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / f"{split}_images", scenes)
        write_scene_images(root / f"{split}_masks", scenes[:1], ".png")
        for scene in scenes:
            write_file(root / f"{split}_labels" / f"{scene.name}.xml", build_voc_xml(scene))


def build_labelme_json(scene):
    shapes = [
        {"label": name, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle"}
        for name, x1, y1, x2, y2 in scene.objects
    ]
    size = {"imageHeight": scene.height, "imageWidth": scene.width}
    return {"version": "5.5.0", "shapes": shapes, "imagePath": f"{scene.name}.jpg", **size}


def write_labelme(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split, scenes)
        for scene in scenes:
            write_file(root / split / f"{scene.name}.json", build_labelme_json(scene))


def build_label_studio_results(scene):
    size = {"original_width": scene.width, "original_height": scene.height}
    results = []
    for index, (name, x1, y1, x2, y2) in enumerate(scene.objects):
        percentages = 100 * np.divide([x1, y1, x2 - x1, y2 - y1], [scene.width, scene.height] * 2)
        value = dict(zip(("x", "y", "width", "height"), percentages.tolist(), strict=True))
        value |= {"rotation": 0, "rectanglelabels": [name]}
        results.append({"id": f"r{index}", "type": "rectanglelabels", "value": value, **size})
    return results


def write_label_studio(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split / "images", scenes)
        tasks = [
            {
                "annotations": [
                    {"result": build_label_studio_results(scene), "was_cancelled": False}
                ],
                "data": {"image": f"/data/local-files/?d={quote(f'{split}/{scene.name}.jpg')}"},
            }
            for scene in scenes
        ]
        write_file(root / split / "project-1.json", tasks)


def write_label_studio_min(root, splits):
    """One file for all splits, whose images are in directories."""
    tasks = []
    for split, scenes in splits.items():
        write_scene_images(root / split, scenes)
        for scene in scenes:
            results = build_label_studio_results(scene)
            regions = [result.pop("value") | result for result in results]
            url = f"s3://bucket/{split}/{quote(scene.name)}.jpg"
            task = {"image": url, "annotation_id": len(tasks) + 1}
            tasks.append(task | ({"label": regions} if regions else {}))
    write_file(root / "project-1.json", tasks)


def write_csv_roboflow(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / split, scenes)
        rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
        for scene in scenes:
            start = f"{scene.name}.jpg,{scene.width},{scene.height}"
            rows += [",".join([start, *map(str, entry)]) for entry in scene.objects]
            rows += [] if scene.objects else [f"{start},,,,,"]
        write_file(root / split / "_annotations.csv", "\n".join(rows) + "\n")


def write_csv_retinanet(root, splits):
    for split, scenes in splits.items():
        write_scene_images(root / "images" / split, scenes)
        rows = [
            ",".join([f"images/{split}/{scene.name}.jpg", *map(str, box), name])
            for scene in scenes
            for name, *box in scene.objects or [[""] * 5]
        ]
        write_file(root / f"{split}.csv", "\n".join(rows) + "\n")


def get_format(export):
    """Return the name of the format that `EXPORTS[export]` writes."""
    return "label-studio" if export.startswith("label_studio") else export.split("_")[0]


EXPORTS = {
    export.__name__.removeprefix("write_"): export
    for export in (
        *(write_voc, write_voc_beside, write_voc_nested, write_voc_affixed),
        *(write_coco, write_coco_cvat, write_coco_roboflow, write_coco_label_studio),
        *(write_yolo, write_yolo_roboflow, write_yolo_darknet, write_yolo_labelimg),
        *(write_kitti, write_bdd, write_bdd_per_image, write_cvat, write_cvat_project),
        *(write_labelme, write_label_studio, write_label_studio_min),
        *(write_csv_roboflow, write_csv_retinanet),
    )
}


def list_text_files(root):
    return sorted(p for p in root.rglob("*") if p.is_file() and p.suffix not in (".jpg", ".png"))
