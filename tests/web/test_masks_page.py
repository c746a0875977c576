"""The outlining server and its page."""

import shlex
import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import TINY
from page_helpers import serve_in_thread
from PIL import Image, ImageDraw

import kcotton
from kcotton.annotations.label_maps import BACKGROUND, LEAF, LESION, compute_severity
from kcotton.annotations.masks import load_masks
from kcotton.api.outlining import open_outlining
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest
from kcotton.web.masks import EncodedMask, build_masks_app

SIZE = (96, 64)


@pytest.fixture
def photos(tmp_path):
    """Four leaves with one stem. The last is stored rotated, with an EXIF orientation."""
    names = ["rust/1.jpg", "rust/1.png", "healthy/1.jpg", "healthy/1.jpeg"]
    files = [tmp_path / "my leaves" / name for name in names]
    for index, file in enumerate(files):
        image, exif = Image.new("RGB", SIZE, "white"), Image.Exif()
        ImageDraw.Draw(image).ellipse((10 + index, 10, 86, 54), (40, 130, 40))
        ImageDraw.Draw(image).circle((30, 32), 4 + index, (170, 90, 20))
        if file == files[-1]:
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file, exif=exif)
    return files


def create_app(directory):
    photo_paths = [str(directory / "my leaves")]
    return build_masks_app(*open_outlining(directory / "run", photo_paths, directory / "masks"))


def get_task(client, digest=""):
    return client.get("/api/state", params={"photo": digest}).json()["task"]


def post_mask(client, task, label_map):
    body = {
        "mask": EncodedMask.from_label_map(label_map).model_dump(),
        "revision": task["revision"],
    }
    return client.post(f"/api/masks/{task['id']}", json=body)


def create_label_map(outer, inner):
    label_map = np.full(SIZE[::-1], outer, "uint8")
    label_map[10:40, 20:50] = inner
    return label_map


def read_masks(directory, photos):
    masks = load_masks(directory / "masks", photos).by_photo
    return {photo: mask.read_label_map(SIZE) for photo, mask in masks.items()}


def test_saved_masks_round_trip_with_any_classes(tmp_path, photos):
    client, expected = TestClient(create_app(tmp_path)), {}
    class_pairs = [(BACKGROUND, LESION), (LEAF, LEAF), (LESION, LEAF), (BACKGROUND, LEAF)]
    for photo, classes in zip(photos, class_pairs, strict=True):
        task = get_task(client, compute_file_digest(photo)[:32])
        label_map = create_label_map(*classes)
        assert read_masks(tmp_path, photos).keys() == expected.keys()
        assert post_mask(client, task, label_map).status_code == 204
        expected[photo] = label_map
    assert get_task(client) is None
    np.testing.assert_equal(read_masks(tmp_path, photos), expected)

    state = TestClient(create_app(tmp_path)).get("/api/state").json()
    assert state["progress"]["photo_counts"] == {"healthy": 2, "rust": 2}
    assert len(state["progress"]["masks"]) == 4
    assert shlex.split(state["commands"][0])[3:5] == ["--data", str(tmp_path / "my leaves")]


def test_other_tools_mask_is_overridden_but_not_modified(tmp_path, photos):
    other_file = tmp_path / "masks/rust/1.png"
    other_file.parent.mkdir(parents=True)
    label_map = create_label_map(BACKGROUND, LEAF)
    label_map[20:25, 30:35] = LESION
    Image.fromarray(label_map).save(other_file)
    content, client = other_file.read_bytes(), TestClient(create_app(tmp_path))
    task = get_task(client, client.get("/api/state").json()["progress"]["masks"][0]["id"])
    assert task["origin"] == "imported"
    post_mask(client, task, create_label_map(BACKGROUND, LEAF))
    assert other_file.read_bytes() == content
    severities = map(compute_severity, read_masks(tmp_path, photos).values())
    assert sorted(severities) == [0, 25 / 900]


def test_stale_revision_conflicts_across_servers(tmp_path, photos):
    first, second = TestClient(create_app(tmp_path)), TestClient(create_app(tmp_path))
    task, label_map = get_task(first), create_label_map(BACKGROUND, LEAF)
    assert [post_mask(first, task, label_map).status_code for _ in range(2)] == [204, 204]
    assert post_mask(second, task, create_label_map(LEAF, LESION)).status_code == 409
    np.testing.assert_equal(list(read_masks(tmp_path, photos).values()), [label_map])


def test_invalid_input_is_rejected(tmp_path, photos):
    client = TestClient(create_app(tmp_path))
    task = get_task(client)
    assert "no leaf" in post_mask(client, task, create_label_map(0, 0)).text
    assert "must have size" in post_mask(client, task, create_label_map(0, 1).T).text
    assert read_masks(tmp_path, photos) == {}
    with pytest.raises(KcottonError, match="would be read as photos"):
        open_outlining(tmp_path / "run", [str(tmp_path)], tmp_path / "masks")


def test_page_draws_with_mouse_and_touch(tmp_path, photos, phone):
    from playwright.sync_api import expect

    devtools, severity = phone.context.new_cdp_session(phone), phone.locator("#severity")

    def send_touch(event_type, *offsets):
        points = [{"x": x + offset, "y": y, "id": index} for index, offset in enumerate(offsets)]
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})

    with serve_in_thread(create_app(tmp_path)) as url:
        phone.goto(url)
        expect(severity).to_contain_text("lesion")
        proposed_text, box = severity.inner_text(), phone.locator("#stage").bounding_box()
        x, y = box["x"] + box["width"] * 0.6, box["y"] + box["height"] / 2
        phone.mouse.click(x, y)
        expect(severity).not_to_have_text(proposed_text)
        edited_text = severity.inner_text()
        phone.reload()
        expect(severity).to_have_text(edited_text)
        phone.locator("#undo").click()
        expect(severity).to_have_text(proposed_text)

        send_touch("touchStart", -20)
        send_touch("touchStart", -20, 20)
        send_touch("touchMove", -40, 40)
        send_touch("touchEnd")
        expect(severity).to_have_text(proposed_text)
        assert phone.locator("#stage").bounding_box()["width"] == pytest.approx(
            2 * box["width"], abs=1
        )
        send_touch("touchStart", 0)
        send_touch("touchMove", 60)
        send_touch("touchEnd")
        expect(severity).not_to_have_text(proposed_text)
        edited_text = severity.inner_text()
        assert read_masks(tmp_path, photos) == {}
        phone.wait_for_timeout(600)
        phone.locator("#save").dblclick(delay=50)
        expect(phone.locator("#count")).to_have_text("1 saved")
    (label_map,) = read_masks(tmp_path, photos).values()
    assert f"{compute_severity(label_map):.1%} lesion" == edited_text


@pytest.mark.slow
@pytest.mark.usefixtures("fast_runs")
def test_unlabeled_photos_reach_a_severity(tmp_path, sample):
    leaves = tmp_path / "my leaves"
    shutil.copytree(sample / "images/synthetic_bacterial_blight", leaves)
    client = TestClient(create_app(tmp_path))
    for _ in range(6):
        task = get_task(client)
        label_map = EncodedMask(**task["mask"]).to_label_map()
        label_map[40:60, 40:60] = LESION
        assert post_mask(client, task, label_map).status_code == 204
    settings = {key: value for key, value in TINY.items() if key != "model.hidden"} | {
        "data.masks": str(tmp_path / "masks"),
        "split.folds": 0,
        "severity.steps": 60,
        "severity.views": 12,
        "not_sure.unfamiliar": 0,
    }
    kcotton.run("severity", leaves, tmp_path / "run", settings=settings, until="evaluate")
    assert "only measures" in (tmp_path / "run/report.html").read_text("utf-8")
    predictions = kcotton.load(tmp_path / "run").predict(sorted(leaves.iterdir()))
    assert all(0 <= prediction.severity <= 1 for prediction in predictions)
