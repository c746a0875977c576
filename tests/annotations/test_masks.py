import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kcotton import KcottonError
from kcotton.annotations.masks import create_synthetic_mask, load_masks
from kcotton.annotations.matching import match_masks
from kcotton.reporting.pages import encode_thumbnail

LESION = np.zeros((16, 32), bool)
LESION[:8, :8] = True


def read_lesions(source, photo="rust/1.jpg", size=(32, 16)):
    return load_masks(source, [Path(photo)], lesions_only=True).by_photo[Path(photo)].read(size)


@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [
        (LESION, "png"),
        (LESION.astype("uint8"), "png"),
        (LESION.astype("uint16"), "png"),
        (LESION.astype("uint8") * 255, "jpg"),
        (LESION[..., None] * np.array([128, 0, 0], "uint8"), "png"),
        (LESION[..., None] * np.array([0, 255, 0], "uint8"), "png"),
        (LESION[..., None] * np.array([0, 0, 0, 255], "uint8"), "png"),
    ],
)
def test_binary_mask_formats_are_read(tmp_path, pixels, suffix):
    Image.fromarray(pixels).save(tmp_path / f"m.{suffix}")
    assert np.array_equal(read_lesions(tmp_path, "m.jpg"), LESION)


def test_labelme_polygon_requires_matching_aspect(tmp_path):
    shape = {"points": [[0, 0], [7, 0], [7, 7], [0, 7]], "shape_type": "polygon"}
    (tmp_path / "m.json").write_text(
        json.dumps({"imageWidth": 32, "imageHeight": 16, "shapes": [shape]})
    )
    assert np.array_equal(read_lesions(tmp_path, "m.jpg"), LESION)
    with pytest.raises(KcottonError, match="another shape"):
        read_lesions(tmp_path, "m.jpg", (16, 32))


def test_mask_matches_only_photo_in_same_directory():
    masks = ["rust/1.png", "miner/1.png", "miner/2.png", "miner/plot1/3.png", "4.png"]
    expected = {
        "photos/rust/1.jpg": "rust/1.png",
        "photos/miner/images/2.jpg": "miner/2.png",
        "photos/rust/2.jpg": None,
        "photos/healthy/1.jpg": None,
        "photos/healthy/2.jpg": None,
        "photos/healthy/plot1/3.jpg": None,
        "photos/rust/4.jpg": "4.png",
    }
    matches = match_masks(list(map(Path, masks)), list(map(Path, expected)))
    assert {photo.as_posix(): masks[index] for photo, index in matches.items()} == {
        photo: mask for photo, mask in expected.items() if mask
    }
    with pytest.raises(KcottonError, match="could be the mask"):
        match_masks([Path("4.png")], [Path("rust/4.jpg"), Path("healthy/4.jpg")])


@pytest.mark.parametrize(
    ("mask", "photo", "is_match"),
    [
        ("valid/IMG-1-_jpg.rf.0a1b2c3d.jpg", "train/rust/IMG (1).jpg", True),
        ("train/1_JPG.rf.0a1b2c3d_mask.png", "rust/1.JPG", True),
        ("train/1_jpg.rf.0a1b2c3d.txt", "rust/1_jpg.rf.99999999.jpg", False),
        ("images/3/0a1b2c3d-my%20leaf.jpg", "rust/my leaf.jpg", True),
        ("/data/upload/3/0a1b2c3d-1.jpg", "rust/1.jpg", True),
        ("labels/0a1b2c3d__1.txt", "rust/1.jpg", True),
        ("labels/train/1.txt", "rust/1.jpg", True),
        ("labels/train/1.txt", "images/test/1.jpg", False),
        ("obj_train_data/rust/1.txt", "rust/1.jpg", True),
        ("SegmentationClass/miner/1.png", "rust/1.jpg", False),
        ("/home/someone/leaves/rust/1.jpg", "rust/1.jpg", True),
        ("1.jpg.png", "rust/1.jpg", True),
    ],
)
def test_exported_mask_names_match_original_photos(mask, photo, is_match):
    assert bool(match_masks([Path(mask)], [Path("/photos", photo)])) == is_match


def test_embedded_photo_has_no_metadata(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "1.jpg", comment="secret", xmp=b"secret")
    assert b"secret" not in base64.b64decode(encode_thumbnail(tmp_path / "1.jpg").partition(",")[2])


def test_synthetic_mask_is_central():
    mask = create_synthetic_mask("a.jpg", (224, 224))
    assert mask[112, 40:184].all()
    assert np.pi / 12 < mask.mean() < 0.7


@pytest.mark.parametrize(
    "lesion",
    [
        {"segmentation": [[0, 0, 8, 0, 8, 8, 0, 8]]},
        {"segmentation": {"size": [16, 32], "counts": [0, *[8, 8] * 7, 8, 8 + 24 * 16]}},
        {"segmentation": {"size": [16, 32], "counts": "0880000000000000P<"}},
        {"segmentation": [0, 0, 8, 0, 8, 8, 0, 8]},
        {"segmentation": [], "bbox": [0, 0, 8, 8]},
    ],
    ids=["polygon", "run lengths", "packed run lengths", "flat polygon", "box"],
)
def test_coco_lesions_exclude_leaf(tmp_path, lesion):
    coco = {
        "images": [{"id": 7, "file_name": "rust/1.jpg", "width": 32, "height": 16}],
        "categories": [{"id": 1, "name": "Leaf"}, {"id": 2, "name": "leaf spot"}],
        "annotations": [
            {"image_id": 7, "category_id": 1, "bbox": [0, 0, 32, 16]},
            {"image_id": 7, "category_id": 2} | lesion,
        ],
    }
    (tmp_path / "_annotations.coco.json").write_text(json.dumps(coco))
    assert np.array_equal(read_lesions(tmp_path), LESION)
    assert np.array_equal(read_lesions(tmp_path / "_annotations.coco.json"), LESION)


@pytest.mark.parametrize("line", ["1 0 0 0.25 0 0.25 0.5 0 0.5", "1 0.125 0.25 0.25 0.5"])
def test_yolo_lesions_exclude_leaf(tmp_path, line):
    (tmp_path / "labels").mkdir()
    (tmp_path / "data.yaml").write_text("names: [leaf, rust]")
    (tmp_path / "labels/1.txt").write_text(f"0 0.5 0.5 1 1\r\n{line}\r\n")
    assert np.array_equal(read_lesions(tmp_path / "labels"), LESION)


def test_labelme_mask_line_and_point_shapes(tmp_path):
    def draw_shape(**shape):
        saved = {"imageWidth": 32, "imageHeight": 16, "shapes": [shape]}
        (tmp_path / "1.json").write_text(json.dumps(saved))
        return read_lesions(tmp_path)

    Image.new("L", (8, 8), 1).save(patch := io.BytesIO(), "PNG")
    encoded = base64.b64encode(patch.getvalue()).decode()
    assert np.array_equal(
        draw_shape(shape_type="mask", points=[[0, 0], [7, 7]], mask=encoded), LESION
    )
    assert (
        draw_shape(shape_type="linestrip", points=[[0, 8], [31, 8]]).sum(axis=0).tolist()
        == [10] * 32
    )
    assert draw_shape(shape_type="point", points=[[16, 8]])[8].sum() == 11
