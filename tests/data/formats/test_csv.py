"""CSV: header conventions, and files as spreadsheets save them."""

import pytest

from daod.data import open_dataset
from tests.data.exports import write_file, write_random_image
from tests.data.support import get_error_message, read_box_rows

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


def write_table(root, text):
    write_random_image(root / "a.jpg")
    return write_file(root / "labels.csv", text)


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,40,30,car,4.5,6,20,18",
        ",Image ID,X Min,X Max,Y Min,Y Max,Label\n0,a,4.5,20,6,18,car",
        "image,x,y,w,h,width,height,label\na.jpg,4.5,6,15.5,12,40,30,car",
        "path,name,left,top,width,height\nC:\\old\\a.jpg,car,4.5,6,15.5,12",
        "file,class,x_center,y_center,width,height\na.jpg,car,12.25,12,15.5,12",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncar,4.5,6,15.5,12,a.jpg",
        "image,x1,y1,x2,y2,x3,y3,x4,y4,class\na.jpg,4.5,9,9,6,20,9,9,18,car",
        "a.jpg,4.5,6,20,18,car",
        "\ufeffsep=;\r\nfilename;class;xmin;ymin;xmax;ymax\r\na.jpg;car;4,5;6;20;18\r\n;;;;;\r\n",
        "filename;class;xmin;ymin;xmax;ymax\na.jpg;car;4,500;6,000;20,000;18,000",
        "Boxes, May\n\nfilename\tclass\txmin\tymin\txmax\tymax\na.jpg\tcar\t4.5\t6\t20\t18",
        f'{HEADER}"a.jpg", "car", "4,5", 6, 20, 18,\n{HEADER}',
    ],
)
def test_csv_header_conventions_give_same_box(tmp_path, text):
    file = write_table(tmp_path, text)
    assert read_box_rows(tmp_path) == read_box_rows(file) == [("car", 0, 4.5, 6, 20, 18)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'{HEADER}a.jpg,car,4,6,"1,020",18', "labels.csv:2: '1,020' could be a decimal"),
        (HEADER.replace(",", ";") + "a.jpg;car;4,5;6;1.020;18", "'1.020' could be a decimal"),
        (f"{HEADER}a.jpg,car,4,5,6,20,18", "6 columns, and this row has 7"),
        (f"{HEADER}a.jpg,car,4,6,20", "6 columns, and this row has 5"),
        (f"{HEADER}a.jpg,car,4,6,,18", "'' is not a number"),
        (f"{HEADER},car,4,6,20,18", "names no image"),
        (f"{HEADER}a.jpg,car,.1,.2,.5,.6", "fractions"),
        ("image,x,y,w,h,angle\na.jpg,4,6,9,9,30", "is rotated"),
        ("a.jpg,20,6,5,5,car", ",bbox=xywh"),
        ("a.jpg,1,4,6,20,18", "found no header"),
        ('image,bbox\na.jpg,"[4, 6, 16, 12]"', ",bbox=xywh"),
    ],
)
def test_csv_errors_name_cause(tmp_path, text, expected):
    assert expected in get_error_message(write_table(tmp_path, text))


def test_csv_reads_bbox_column_without_classes(tmp_path):
    file = write_table(tmp_path, 'image_id,bbox\na,"[4, 6, 16, 12]"')
    assert read_box_rows(f"{file},bbox=xywh") == [("object", 0, 4, 6, 20, 18)]


def test_csv_adds_unlisted_images_only_for_single_table(tmp_path):
    file = write_table(tmp_path, f"{HEADER}a.jpg,car,4,6,20,18")
    write_random_image(tmp_path / "b.jpg")
    assert [len(open_dataset(spec, role="train")) for spec in (tmp_path, file)] == [2, 1]
    file.rename(tmp_path / "train.csv")
    write_file(tmp_path / "val.csv", f"{HEADER}b.jpg,car,4,6,20,18")
    for labels in (True, False):
        assert list(open_dataset(tmp_path, role="train", labels=labels).ids) == ["a"]


def test_csv_split_column_defines_splits(tmp_path):
    write_random_image(tmp_path / "b.jpg")
    write_table(tmp_path, f"split,{HEADER}train,a.jpg,car,4,6,20,18\nVAL,b.jpg,car,4,6,20,18")
    ids = [list(open_dataset(tmp_path, role=role).ids) for role in ("train", "val")]
    assert ids == [["a"], ["b"]]


def test_csv_is_not_read_for_unlabelled_target(tmp_path):
    write_table(tmp_path, f"{HEADER}gone.jpg,car,?")
    assert list(open_dataset(tmp_path, role="train", labels=False).ids) == ["a"]


@pytest.mark.parametrize("names", ["cls,scores", "species,probability", "type,confidence_score"])
def test_csv_accepts_class_and_score_aliases(tmp_path, names):
    header = f"filename,xmin,ymin,xmax,ymax,{names}"
    write_table(tmp_path, f"{header}\na.jpg,4,6,20,18,car,0.9\na.jpg,1,2,3,4,car,0.05")
    assert read_box_rows(tmp_path) == [("car", 0, 4, 6, 20, 18)]
