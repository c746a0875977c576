import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

import kcotton
from kcotton import KcottonError
from kcotton.annotations.label_maps import (
    BACKGROUND,
    LABEL_COLORS,
    LEAF,
    LESION,
    NOT_LESION,
    compute_severity,
)
from kcotton.annotations.masks import load_masks
from kcotton.recipe.loader import load_recipe, parse_settings
from kcotton.utils.arguments import use_command_line_syntax

SIZE = (192, 128)
PHOTOS = [Path(label, f"{label}{index}.jpg") for label in ("healthy", "rust") for index in range(3)]
HEALTHY, DISEASED = PHOTOS[:3], PHOTOS[3:]
BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 176, 0)


def draw_label_map(photo, radius=10):
    index, image = PHOTOS.index(photo), Image.new("L", SIZE)
    ImageDraw.Draw(image).ellipse([10 + index, 10, 180, 118], LEAF)
    if photo in DISEASED:
        ImageDraw.Draw(image).circle((95, 64), radius + index, LESION)
    return np.array(image)


def write_rasters(directory, encode, suffix=".png", radius=10, **options):
    """`encode` maps a label map to an image, or lists the pixel value of each class."""
    directory.mkdir(parents=True, exist_ok=True)
    for photo in PHOTOS:
        labels = draw_label_map(photo, radius)
        image = encode(labels) if callable(encode) else Image.fromarray(np.uint8(encode)[labels])
        image.save(directory / f"{photo.stem}{suffix}", **options)


def list_polygons(photo):
    labels = draw_label_map(photo)
    for label, region in ((LEAF, labels != BACKGROUND), (LESION, labels == LESION)):
        contours, _ = cv2.findContours(np.uint8(region), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        yield from ((label, contour[:, 0] + 0.5) for contour in contours)


def write_labelme(directory, leaf_name, lesion_name):
    for index, photo in enumerate(PHOTOS):
        names = {LEAF: leaf_name.format(index), LESION: lesion_name.format(index)}
        shapes = [{"label": names[n], "points": xy.tolist()} for n, xy in list_polygons(photo)]
        document = {"shapes": shapes, "imageWidth": SIZE[0], "imageHeight": SIZE[1]}
        (directory / f"{photo.stem}.json").write_text(json.dumps(document))


def assert_true_severity(source, mask_classes=None, photos=PHOTOS, tolerance=0.0, radius=10):
    masks = load_masks(source, photos, mask_classes, HEALTHY)
    actual = [compute_severity(masks.by_photo[photo].read_label_map(SIZE)) for photo in photos]
    expected = [compute_severity(draw_label_map(photo, radius)) for photo in photos]
    assert actual == pytest.approx(expected, abs=tolerance)
    return masks


def get_suggested_setting(source, photos=PHOTOS):
    """Assert that loading asks for the setting, and parse the options that it suggests."""
    with (
        use_command_line_syntax(),
        pytest.raises(KcottonError, match=r"shares of the pixels: .*\d%") as raised,
    ):
        load_masks(source, photos, None, HEALTHY)
    options = shlex.split(str(raised.value).splitlines()[-1])
    return load_recipe("severity", parse_settings(options[1::2])).data.mask_classes


def encode_palette(values, colors):
    def encode(labels):
        image = Image.fromarray(np.uint8(values)[labels])
        image.putpalette(np.uint8(colors).tobytes())
        return image

    return encode


def encode_antialiased(labels):
    return Image.fromarray(cv2.GaussianBlur(LABEL_COLORS[labels], (3, 3), 0.6))


VOC_PALETTE = [BLACK, (128, 0, 0), (0, 128, 0)]


@pytest.mark.parametrize("photos", [PHOTOS, DISEASED], ids=["all", "diseased"])
@pytest.mark.parametrize(
    "encode",
    [
        [0, 1, 2],
        [0, 128, 255],
        [BLACK, (1, 1, 1), (2, 2, 2)],
        [BLACK, GREEN, RED],
        [BLACK, (0, 9, 0), RED],
        [(1, 1, 1), GREEN, RED],
        [WHITE, (40, 200, 40), (150, 80, 0)],
        [(9, 9, 9, 0), (*GREEN, 255), (*RED, 255)],
        encode_palette([0, 1, 2], VOC_PALETTE),
        encode_palette([0, 2, 1], VOC_PALETTE),
        lambda labels: Image.fromarray(LABEL_COLORS[labels]).quantize(),
        lambda labels: Image.fromarray(np.uint16(labels)),
    ],
)
def test_conventional_encodings_need_no_setting(tmp_path, encode, photos):
    write_rasters(tmp_path, encode)
    assert_true_severity(tmp_path, photos=photos)


@pytest.mark.parametrize(
    ("encode", "suffix"),
    [
        ([WHITE, GREEN, RED], ".jpg"),
        ([BLACK, GREEN, RED], ".jpg"),
        ([0, 128, 255], ".jpg"),
        (encode_antialiased, ".png"),
    ],
)
def test_blended_edges_snap_to_classes(tmp_path, encode, suffix):
    write_rasters(tmp_path, encode, suffix)
    assert_true_severity(tmp_path, tolerance=0.004)


@pytest.mark.parametrize("values", [[0, 1, 2], [255, 254, 253]])
def test_white_is_zero_tiff(tmp_path, values):
    write_rasters(tmp_path, values, ".tif", tiffinfo={262: 0})
    assert_true_severity(tmp_path)


def test_ignore_index_counts_in_neither_area(tmp_path):
    def encode(labels):
        labels[:, :95] = 255
        return Image.fromarray(labels)

    write_rasters(tmp_path, encode)
    label_map = load_masks(tmp_path, PHOTOS).by_photo[PHOTOS[3]].read_label_map(SIZE)
    assert compute_severity(label_map) == compute_severity(draw_label_map(PHOTOS[3])[:, 95:])


@pytest.mark.parametrize(
    ("values", "name", "text"),
    [
        ([0, 2, 1], "_classes.csv", "Pixel Value, Class\n0, background\n1, rust\n2, leaf"),
        ([0, 2, 1], "class_names.txt", "_background_\nrust\ncotton leaf"),
        ([0, 2, 1], "labels.txt", "__ignore__\n_background_\nrust\nleaf"),
        ([0, 2, 1], "classes.txt", "rust\nleaf"),
        ([9, 7, 5], "key.txt", "9 = background\n7 = leaf\n5 = lesion"),
        ([0, 2, 1], "classes.json", '{"background": 0, "spot": 1, "leaf": 2}'),
        ([0, 2, 1], "id2label.json", '{"0": "background", "1": "spot", "2": "leaf"}'),
        ([BLACK, RED, GREEN], "labelmap.txt", "# label:rgb\nleaf:255,0,0::\nrust:0,176,0::"),
        ([BLACK, RED, GREEN], "../class_dict.csv", "name,r,g,b\nleaf,255,0,0\nrust,0,176,0"),
    ],
)
def test_class_table_overrides_conventions(tmp_path, values, name, text):
    write_rasters(tmp_path / "masks", values)
    (tmp_path / "masks" / name).write_text(text, encoding="utf-8-sig")
    assert Path(name).name in assert_true_severity(tmp_path / "masks").notes[0]


@pytest.mark.parametrize("photos", [PHOTOS, DISEASED], ids=["all", "diseased"])
@pytest.mark.parametrize(
    "values",
    [
        [0, 2, 1],
        [1, 2, 3],
        [2, 1, 0],
        [1, 0, 2],
        [0, 1, 255],
        [0, 255, 128],
        [BLACK, RED, GREEN],
        [BLACK, (51, 221, 255), (250, 50, 83)],
        [BLACK, (170, 85, 0), (85, 170, 127)],
        [(0, 0, 255), GREEN, RED],
    ],
)
def test_undeclared_encodings_suggest_working_setting(tmp_path, values, photos):
    write_rasters(tmp_path, values)
    assert_true_severity(tmp_path, get_suggested_setting(tmp_path, photos), photos)


def test_values_without_zero_or_with_extra_class_need_setting(tmp_path):
    write_rasters(tmp_path / "a", [1, 1, 2])
    assert set(get_suggested_setting(tmp_path / "a")) == {"1", "2"}

    def add_ruler(labels):
        labels[:4] = 3
        return Image.fromarray(labels)

    write_rasters(tmp_path / "b", add_ruler)
    assert set(get_suggested_setting(tmp_path / "b")) == {"0", "1", "2", "3"}
    assert_true_severity(tmp_path / "b", {"3": "background"})


def test_setting_accepts_integer_keys_and_reports_unused_ones(tmp_path):
    write_rasters(tmp_path, [0, 2, 1])
    recipe = load_recipe("severity", {"data.mask_classes": {2: "leaf", 1: "lesion", 7: "ignore"}})
    assert (
        "data.mask_classes 7" in assert_true_severity(tmp_path, recipe.data.mask_classes).notes[1]
    )
    with pytest.raises(KcottonError, match="healthy leaves would be largely lesion"):
        assert_true_severity(tmp_path, {"1": "leaf", "2": "lesion"})


def test_severe_leaves_are_not_swapped(tmp_path):
    write_rasters(tmp_path, [0, 1, 2], radius=48)
    masks = assert_true_severity(tmp_path, radius=48)
    assert compute_severity(masks.by_photo[PHOTOS[-1]].read_label_map(SIZE)) > 0.55


def test_error_names_renumbered_mask(tmp_path):
    write_rasters(tmp_path, [0, 1, 2])
    Image.fromarray(np.uint8([0, 2, 1])[draw_label_map(PHOTOS[4])]).save(tmp_path / "rust1.png")
    with pytest.raises(KcottonError, match=r"cover 9\d\.\d% of it \(rust1\.png\)"):
        load_masks(tmp_path, PHOTOS)


def test_lesion_masks_mix_with_label_maps(tmp_path):
    write_rasters(tmp_path, [0, 1, 2])
    lesions = draw_label_map(PHOTOS[3]) == LESION
    Image.fromarray(lesions).save(tmp_path / f"{PHOTOS[3].stem}.png")
    label_map = load_masks(tmp_path, PHOTOS).by_photo[PHOTOS[3]].read_label_map(SIZE)
    assert np.array_equal(label_map, np.where(lesions, LESION, NOT_LESION))


@pytest.mark.parametrize(
    ("values", "expected"), [([0, 255, 255], "leaf"), ([255, 255, 0], "lesion")]
)
def test_binary_leaf_outlines_and_inverted_masks_need_setting(tmp_path, values, expected):
    write_rasters(tmp_path, values)
    assert sorted(get_suggested_setting(tmp_path).values()) == ["background", expected]


def test_separate_paint_colors_are_lesions_unless_one_encloses_the_others(tmp_path):
    def encode(labels):
        pixels = np.uint8([BLACK, BLACK, (0, 0, 255)])[labels]
        pixels[20:30, 20:30] = (255, 255, 0)
        return Image.fromarray(pixels)

    write_rasters(tmp_path / "a", encode)
    mask = load_masks(tmp_path / "a", DISEASED, lesions_only=True).by_photo[PHOTOS[3]]
    assert mask.read(SIZE).sum() == (draw_label_map(PHOTOS[3]) == LESION).sum() + 100
    write_rasters(tmp_path / "b", [BLACK, (170, 85, 0), (255, 170, 255)])
    with pytest.raises(KcottonError, match="would enclose the others"):
        load_masks(tmp_path / "b", DISEASED, lesions_only=True)


@pytest.mark.parametrize(
    "names", [("leaf{}", "lesion{}"), ("cotton leaf", "leaf spot"), ("Leaf_0{}", "rust")]
)
def test_shape_names_map_to_classes(tmp_path, names):
    write_labelme(tmp_path, *names)
    assert_true_severity(tmp_path, tolerance=0.001)


@pytest.mark.parametrize("names", [("Blatt", "Fleck"), ("leaf", "dead leaf"), ("plant", "spot")])
def test_unclear_shape_names_need_setting(tmp_path, names):
    write_labelme(tmp_path, *names)
    assert set(get_suggested_setting(tmp_path, DISEASED)) == set(names)
    assert_true_severity(
        tmp_path, dict(zip(names, ("leaf", "lesion"), strict=True)), tolerance=0.001
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [("obj.names", "rust\nleaf\n"), ("data.yaml", "names: {0: rust, 1: leaf}"), ("notes.md", "")],
)
def test_yolo_class_names_map_to_classes(tmp_path, name, text):
    (tmp_path / "labels/train").mkdir(parents=True)
    (tmp_path / name).write_text(text)
    for photo in PHOTOS:
        rows = [[LESION - label, *(xy / SIZE).ravel()] for label, xy in list_polygons(photo)]
        lines = "\n".join(" ".join(map(str, row)) for row in rows)
        (tmp_path / f"labels/train/{photo.stem}.txt").write_text(lines)
    for source in (tmp_path, tmp_path / "labels"):
        assert_true_severity(source, {} if text else get_suggested_setting(source), tolerance=0.004)


@pytest.fixture
def leaves(tmp_path):
    for index, photo in enumerate(PHOTOS):
        (tmp_path / "leaves" / photo.parent).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(index).integers(0, 255, (16, 24, 3), "uint8")
        Image.fromarray(noise).resize(SIZE).save(tmp_path / "leaves" / photo)
    return tmp_path / "leaves"


def test_audit_reports_severity_and_follows_changes(leaves, tmp_path, capsys):
    masks, out = tmp_path / "masks", tmp_path / "audit"
    write_rasters(masks, [0, 1, 2])
    (masks / f"{PHOTOS[0].stem}.png").rename(masks / "stray.png")

    def audit_severities(out=None, **mask_classes):
        settings = {"data.masks": str(masks), "data.mask_classes": mask_classes, "split.folds": 0}
        rows = kcotton.audit(leaves, out=out, settings=settings)["images"]
        return [row["mask_severity"] for row in rows]

    expected = [None, *(compute_severity(draw_label_map(photo)) for photo in PHOTOS[1:])]
    assert audit_severities() == pytest.approx(expected, abs=0.001)
    printed = "".join(capsys.readouterr())
    assert f"rust: {expected[3]:.1%} to {expected[5]:.1%}" in printed
    assert re.search(r"Not used.*stray\.png", printed)

    assert audit_severities(out) == pytest.approx(expected, abs=0.001)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.partition('id="masks"')[2].count("data:image/jpeg") == 4
    assert str(tmp_path) not in page

    write_rasters(masks, [0, 1, 2], radius=30)
    assert audit_severities(out)[-1] > 0.2
    with pytest.raises(KcottonError, match=r"no lesion.*data\.mask_classes"):
        audit_severities(out, **{"1": "leaf", "2": "ignore"})


def test_audit_reads_masks_of_photos_without_classes(leaves, tmp_path):
    write_rasters(tmp_path / "masks", [0, 1, 2])
    result = kcotton.audit(leaves / "rust", settings={"data.masks": str(tmp_path / "masks")})
    expected = [compute_severity(draw_label_map(photo)) for photo in DISEASED]
    assert [row["mask_severity"] for row in result["images"]] == pytest.approx(expected, abs=0.001)
