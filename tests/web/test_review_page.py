"""The labelling page in Chromium."""

import errno
from dataclasses import replace
from pathlib import Path

import pytest
import requests
from helpers import read_rows, start_server
from page_helpers import serve_in_thread
from review_helpers import (
    CLASSES,
    click_button,
    create_session,
    get_photo_id,
    open_page,
    press_key,
    wait_until_ready,
    write_photos,
)

from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.session import ReviewSession
from kcotton.datasets.dataset import Design
from kcotton.datasets.label_schema import LabelSchema
from kcotton.web.review import build_review_app

# The second click is on the element that is then at the same position, as a finger's would be.
DOUBLE_CLICK = """async (button) => {
  const { x, y } = button.getBoundingClientRect();
  const secondClick = new Promise((resolve) => setTimeout(resolve, 250));
  button.click();
  await secondClick;
  document.elementFromPoint(x + 9, y + 9).click();
}"""


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path, 6)


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def page(phone, photos, table):
    phone.set_viewport_size({"width": 360, "height": 640})
    with serve_in_thread(build_review_app(create_session(photos, table))) as url:
        open_page(phone, url)
        yield phone


def read_labels(table):
    return [row["label"] for row in read_rows(table)]


def submit_name(page, selector, name):
    page.fill(selector, name)
    press_key(page, "Enter")


def test_review_command_serves_the_page(trained, photos, table, phone):
    with start_server("review", trained, table.parent, "--labels", table) as url:
        open_page(phone, url)
        assert "The model's guess" in phone.inner_text("#guess")
        press_key(phone, "2")
        press_key(phone, "s")
        open_page(phone, url)
        click_button(phone, "#undo")
        assert phone.inner_text("#queue-new") == "New photos (5)"
        assert phone.evaluate("document.documentElement.scrollWidth") <= 390
        assert phone.evaluate("document.getElementById('photo').naturalWidth") == 64

        assert requests.get(url, headers={"Host": "other.invalid"}).status_code == 400
        cross_site_headers = {"Sec-Fetch-Site": "cross-site"}
        assert requests.post(f"{url}/api/undo", headers=cross_site_headers).status_code == 403
        assert requests.get(f"{url}/api/photo/unknown").status_code == 400
    assert read_labels(table) == ["synthetic_curl_virus"]


def test_unseen_photo_is_not_labelled_and_errors_name_their_cause(page, photos, table, monkeypatch):
    page.locator("#classes button").first.evaluate(DOUBLE_CLICK)
    wait_until_ready(page)
    assert read_labels(table) == ["blight"]

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device", str(table))

    photo_id = get_photo_id(page)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", raise_disk_full)
        press_key(page, "2")
    assert "No space left" in page.inner_text("#problem")
    assert (get_photo_id(page), read_labels(table)) == (photo_id, ["blight"])

    # Routing disables the HTTP cache, which has the photo.
    pending_routes = []
    page.route(f"**/api/photo/{photo_id}", lambda route: pending_routes.append(route))
    with page.expect_request(f"**/api/photo/{photo_id}"):
        page.reload()
    page.wait_for_timeout(350)
    page.keyboard.press("2")
    (photo,) = (photo for photo in photos if photo.digest == photo_id)
    photo.file.unlink()
    pending_routes[0].continue_()
    wait_until_ready(page)
    assert photo.path in page.inner_text("#photo-problem")
    press_key(page, "2")
    press_key(page, "s")
    assert read_labels(table) == ["blight", ""]


def test_classes_are_added_renamed_and_merged_with_stable_keys(page, table):
    press_key(page, "2")
    page.fill("#new-name", "not sure")
    click_button(page, "#new-class .row button")
    assert "cannot be a class" in page.inner_text("#new-class .feedback")
    page.keyboard.type("us")
    assert page.input_value("#new-name") == "not sureus"

    submit_name(page, "#new-name", "3")
    submit_name(page, "#new-name", "=<b>mites</b>")
    submit_name(page, "#new-name", "Fusarium wilt")
    click_button(page, "text=Yes: rename it")
    assert read_labels(table) == ["Fusarium wilt", "3", "'=<b>mites</b>", "Fusarium wilt"]

    click_button(page, "#open-gallery")
    page.click("summary")
    page.select_option("#old-name", "3")
    submit_name(page, "#target-name", "blight")
    click_button(page, "#rename-class >> text=Merge “3” into “blight”")
    page.select_option("#filter-class", "Fusarium wilt")
    page.wait_for_selector("text=1 to 2 of 2")
    click_button(page, "#thumbnails button >> nth=0")
    assert page.locator("#classes kbd, #classes span").all_inner_texts() == [
        *("1", "blight", "2", "Fusarium wilt", "3", "healthy", "5", "=<b>mites</b>")
    ]
    press_key(page, "5")
    assert page.inner_text("#last-text") == "Last: =<b>mites</b> (was Fusarium wilt)"
    assert sorted(read_labels(table)) == [*["'=<b>mites</b>"] * 2, "Fusarium wilt", "blight"]
    assert page.locator("b").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [(360, 640), (1280, 720)])
def test_photo_classes_and_undo_are_in_the_viewport(phone, photos, table, size):
    classes = [*CLASSES, *(f"leaf_condition_{index}" for index in range(9))]
    session = ReviewSession(classes, None, [], LabelTable(table), photos)
    phone.set_viewport_size({"width": size[0], "height": size[1]})
    with serve_in_thread(build_review_app(session)) as url:
        open_page(phone, url)
        press_key(phone, "1")
    for element in phone.locator("#photo, #classes button, #undo, #skip").all():
        box = element.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= size[0]
        assert 0 <= box["y"] < box["y"] + box["height"] <= size[1]
    assert phone.locator("#photo").bounding_box()["height"] >= 200
    assert phone.evaluate("choices.scrollHeight <= choices.clientHeight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first_keys", "edit_keys", "expected_text"),
    [
        ("grade_only", ["0"], ["2"], "grade 2"),
        ("single_label", ["a", "0", "Enter"], ["b", "Enter"], "rust; grade 0"),
        ("multi_label", ["b", "1", "Enter"], ["c", "2", "Enter"], "miner; rust; grade 2"),
    ],
)
def test_graded_sample_is_edited_from_the_gallery(
    phone, photos, table, kind, first_keys, edit_keys, expected_text
):
    schema = LabelSchema(kind=kind, grades=("0", "1", "2"))
    classes = [] if kind == "grade_only" else ["miner", "rust"]
    sample = [replace(photo, design=Design(plot="<i>A</i>")) for photo in photos]
    session = ReviewSession(classes, None, [], LabelTable(table, schema), sample)
    with serve_in_thread(build_review_app(session)) as url:
        open_page(phone, url)
        for key in first_keys:
            press_key(phone, key)
        assert phone.inner_text("#plots") == "<i>A</i>: 1 of 6 labelled"
        click_button(phone, "#open-gallery")
        click_button(phone, "#thumbnails button")
        for key in edit_keys:
            press_key(phone, key)
        assert phone.locator("#thumbnails span").all_inner_texts() == [expected_text]
    assert [row["grade"] for row in read_rows(table)] == [expected_text[-1]]


@pytest.mark.slow
def test_retry_after_a_lost_response_is_one_decision(page, table):
    def drop_response(route):
        route.fetch()
        route.abort()

    page.route("**/api/decide", drop_response, times=1)
    press_key(page, "1")
    assert "does not answer" in page.inner_text("#problem")
    press_key(page, "1")
    assert (page.inner_text("#problem"), read_labels(table)) == ("", ["blight"])
    press_key(page, "u")
    assert read_labels(table) == []
