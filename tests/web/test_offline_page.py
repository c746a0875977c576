import functools
import http.server
import io
import os
import shutil
import threading

import numpy as np
import pytest
from helpers import TINY, open_data
from page_helpers import add_photos, download_log
from PIL import ExifTags, Image

import kcotton
from kcotton.tasks.scores import REASONS
from kcotton.utils.files import compute_file_digest
from kcotton.web import bundle
from kcotton.web.wording import ENGLISH

expect = pytest.importorskip("playwright.sync_api").expect
BLIGHT, HEALTHY = "synthetic_bacterial_blight", "synthetic_healthy"
NAME, ADVICE = "<b>Mancha</b>", "</script><img src=x> Avise o técnico"


@pytest.fixture(scope="session")
def run(sample, made_once):
    def create_run(out):
        table = out.with_name("wording.csv")
        table.write_text(f"key,text,advice\n{BLIGHT},{NAME},{ADVICE}\n", encoding="utf-8")
        overrides = {"model.hidden": [], "split.folds": 0}
        kcotton.run("quick", sample, out, settings=TINY | overrides, until="evaluate")
        kcotton.export(out, "web", wording=table)

    return made_once("web", create_run)


@pytest.fixture
def page(run, phone, tmp_path):
    """The file alone, opened with no network."""
    schemes = []
    phone.context.set_offline(True)
    phone.on("request", lambda request: schemes.append(request.url[:5]))
    phone.goto(shutil.copy(run / "export/web/index.html", tmp_path / "a.html").as_uri())
    expect(phone.locator("#status")).to_contain_text("Ready")
    yield phone
    assert set(schemes) <= {"file:", "data:", "blob:"}


def find_most_confident_path(run, directory, label):
    predictions = [item for item in kcotton.predict(run, directory) if item.label == label]
    return max(predictions, key=lambda item: item.probabilities[label]).path


def test_page_matches_predict(page, run, sample, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    large = Image.open(find_most_confident_path(run, sample / "images", BLIGHT)).resize(
        (3000, 4000)
    )
    large.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif)
    files = [*sorted(sample.glob("images/*/0[0-2].png")), tmp_path / "turned.jpg"]
    add_photos(page, *files)
    logged, expected = download_log(page, tmp_path), kcotton.predict(run, files)
    assert [row["answer"] for row in logged] == [item.label or "not_sure" for item in expected]
    for row, item in zip(logged, expected, strict=True):
        if item.label:
            assert float(row["confidence"]) == pytest.approx(
                item.probabilities[item.label], abs=0.01
            )
    assert {row["model"] for row in logged} == {
        compute_file_digest(run / "export/heatmap.tflite")[:16]
    }
    assert [row["reason"] for row in logged] == [item.reason or "" for item in expected]
    assert len(page.workers) == 1
    assert all(row["saved"] >= row["time"] for row in logged)
    assert Image.open(tmp_path / "log" / logged[-1]["path"]).size == (750, 1000)


def test_log_persists_across_reload_and_opens_as_a_dataset(page, run, sample, tmp_path):
    blight, healthy = (
        find_most_confident_path(run, sample / "images", label) for label in (BLIGHT, HEALTHY)
    )
    page.context.grant_permissions(["geolocation"])
    page.context.set_geolocation({"latitude": -1.5, "longitude": 30.25})
    page.get_by_label("Plot").fill('=Talhão, "3"')
    page.get_by_label("Record where").check()
    add_photos(page, healthy, source="#camera")
    add_photos(page, healthy)
    assert page.locator("#verdict h2").inner_text() == "Synthetic healthy"
    assert page.locator(".scale").count() == 0
    add_photos(page, blight)
    assert page.locator("#verdict h2").inner_text() == NAME
    assert page.locator(".advice").inner_text() == ADVICE
    assert page.locator(".scale").count() == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_text("Next plant").click()
    Image.new("RGB", (64, 64)).save(black := io.BytesIO(), "PNG")
    add_photos(
        page,
        {"name": "black.png", "mimeType": "image/png", "buffer": black.getvalue()},
        {"name": "bad.heic", "mimeType": "image/heic", "buffer": b"broken"},
    )
    assert "bad.heic cannot be opened" in page.locator("#problem").inner_text()
    assert "Not sure" in page.locator("#verdict").inner_text()
    assert (page.locator("article").count(), page.locator(".scale").count()) == (1, 0)
    page.get_by_label("Is this right?").select_option(HEALTHY)
    logged = download_log(page, tmp_path)
    page.reload()
    expect(page.locator("#verdict h2")).to_have_text("Synthetic healthy")
    assert download_log(page, tmp_path) == logged

    assert [row["label"] for row in logged] == ["", "", "", HEALTHY]
    assert len({row["group"] for row in logged}) == 2
    assert (logged[0]["plot"], logged[0]["latitude"]) == ('\'=Talhão, "3"', "-1.5")
    (taught,) = open_data(tmp_path / "log.zip").photos
    assert (taught.label, taught.group) == (HEALTHY, logged[3]["group"])
    assert np.asarray(Image.open(taught.file)).max() == 0


def test_logged_plant_can_be_edited(page, run, sample, tmp_path):
    # Two different photos, because a survey applies a correction to every copy of a photo.
    for plot, label in (("East", BLIGHT), ("West", HEALTHY)):
        page.get_by_label("Plot").fill(plot)
        add_photos(page, find_most_confident_path(run, sample / "images", label))
        page.get_by_text("Next plant").click()
    page.locator("#plants button").last.click()
    page.get_by_label("Plot").fill("North")
    page.get_by_label("Is this right?").select_option(label="Something else")
    expect(page.locator("#verdict h2")).to_have_text("Something else")
    page.get_by_text("Finish editing").click()
    assert page.get_by_label("Plot").input_value() == "West"
    download_log(page, tmp_path)
    result = kcotton.survey(run, tmp_path / "log.zip", out=tmp_path / "survey")
    assert {name: item["declined"] for name, item in result["plots"].items()} == {
        "North": 1,
        "West": 0,
    }
    assert "1 photo labelled on the phone" in result.text


def test_page_warns_when_storage_and_position_are_unavailable(run, phone, sample, tmp_path):
    phone.add_init_script("indexedDB.open = () => { throw new Error(); };")
    phone.add_init_script("Object.defineProperty(self, 'isSecureContext', { value: false })")
    phone.goto((run / "export/web/index.html").as_uri())
    expect(phone.locator("#storage")).to_contain_text("cannot keep")
    expect(phone.get_by_text("from an https:// address")).to_be_visible()
    expect(phone.get_by_label("Record where")).to_be_disabled()
    expect(phone.locator("#status")).to_contain_text("Ready")
    add_photos(phone, sample / f"images/{BLIGHT}/00.png")
    assert len(download_log(phone, tmp_path)) == 1


def reload_page(page):
    """Reload once the log is stored, which a download waits for."""
    with page.expect_download():
        page.locator("#download").click()
    page.reload()
    expect(page.locator("#status")).not_to_contain_text("Getting ready")


def test_plants_stay_in_their_plots(page, sample, tmp_path):
    photo, plot = sample / f"images/{HEALTHY}/00.png", page.get_by_label("Plot")
    plot.fill("Nrth")
    add_photos(page, photo)
    page.locator("#next").click()
    add_photos(page, photo)
    plot.fill("North")
    expect(page.locator("#plant-name")).to_have_text("Plant 2 · Plot Nrth")
    page.get_by_text("Rename Nrth to North (plants: 2)").click()
    plot.fill("South")
    page.locator("#next").click()
    add_photos(page, photo)

    page.locator("#plants button").last.click()
    page.get_by_text("Remove this photo").click()
    assert page.locator("article").count() == 0
    page.locator("#undo").click()
    reload_page(page)
    expect(page.locator("#editing")).to_be_in_viewport()
    expect(page.locator("#plant-name")).to_have_text("Plant 1 · Plot North")
    page.wait_for_function("() => document.querySelector('article img').naturalWidth > 0")
    page.get_by_text("Remove this photo").click()
    add_photos(page, photo)
    page.get_by_text("Finish editing").click()
    expect(page.locator("#plant-name")).to_have_text("Plant 1 · Plot South")
    page.locator("#next").click()
    add_photos(page, photo)
    assert [row["plot"] for row in download_log(page, tmp_path)] == ["North"] * 2 + ["South"] * 2


# Stores plants as the page of kcotton 0.3.0 did. A leaf is a label or an abstention reason.
STORE_OLD_PLANTS = """async ([plants, known]) => {
    const canvas = new OffscreenCanvas(8, 8);
    canvas.getContext("2d");
    const picture = await canvas.convertToBlob({ type: "image/jpeg" });
    const createLeaf = (value) => known.includes(value)
        ? { label: value, confidence: 0.99, picture } : { label: null, reason: value, picture };
    const request = indexedDB.open("kcotton", 1);
    await new Promise((resolve) => { request.onsuccess = resolve; });
    const transaction = request.result.transaction("plants", "readwrite");
    plants.forEach(([plot, leaves], index) => transaction.objectStore("plants").put(
        { id: `a${index}`, plot, time: 1e12, saved: 1e12, known, leaves: leaves.map(createLeaf) }));
    await new Promise((resolve) => { transaction.oncomplete = resolve; });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_old_plants_are_tallied_and_merged_across_tabs(page, tmp_path):
    reasons = ["ambiguous", "maybe_damaged", "unfamiliar", "too_far"]
    plants = [["12-B", [HEALTHY] * 7 + ["maybe_damaged"]], ["12-B", [HEALTHY] * 3]]
    plants += [["East", reasons], ["East", [HEALTHY, BLIGHT]]]
    page.evaluate(STORE_OLD_PLANTS, [plants, [BLIGHT, HEALTHY]])
    expect(page.locator(".tally p")).to_contain_text(
        ["Diseased plants: 1 of 2", "Healthy plants: 2 of 2"]
    )
    expect(page.locator(".tally li")).to_have_text(
        ["Not sure: 1", f"{NAME}: 1", "Synthetic healthy: 2"]
    )
    page.evaluate("document.dir = 'rtl'")
    first_left, last_left = page.locator(".tally h3 bdi").last.evaluate(
        """({ firstChild }) => [0, 3].map((index) => {
            const range = new Range();
            range.setStart(firstChild, index);
            range.setEnd(firstChild, index + 1);
            return range.getBoundingClientRect().left;
        })"""
    )
    assert first_left < last_left

    page.locator("#plants button").nth(1).click()
    expect(page.locator("article > p")).to_have_text([ENGLISH[key] for key in reasons[::-1]])
    # Another tab adds a leaf, which this tab has not read when it saves its correction.
    plants[2][1].append(HEALTHY)
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    page.evaluate(STORE_OLD_PLANTS, [plants, [BLIGHT, HEALTHY]])
    page.get_by_label("Is this right?").last.select_option(BLIGHT)
    rows = [row for row in download_log(page, tmp_path) if row["group"] == "a2"]
    assert [row["label"] for row in rows] == [BLIGHT, "", "", "", ""]
    assert [row["reason"] for row in rows] == [*REASONS.values(), ""]


def test_storage_and_worker_failures_lose_no_photos(page, sample):
    photo = sample / f"images/{HEALTHY}/00.png"
    # Every connection closes after one transaction, and the worker fails once.
    page.evaluate(
        """() => {
        const { transaction } = IDBDatabase.prototype;
        IDBDatabase.prototype.transaction = function (...parameters) {
            if (window.isFull) throw new DOMException("", "QuotaExceededError");
            try { return transaction.apply(this, parameters); } finally { this.close(); }
        };
    }"""
    )
    page.workers[0].evaluate("self.createImageBitmap = undefined")
    add_photos(page, photo)
    page.locator("#retry").click()
    expect(page.locator("article")).to_have_count(1)
    expect(page.locator("#storage")).to_be_hidden()
    page.evaluate("window.isFull = true")
    add_photos(page, photo)
    page.locator("#clear").scroll_into_view_if_needed()
    expect(page.locator("#storage")).to_be_in_viewport()
    page.evaluate("window.isFull = false")
    add_photos(page, photo)
    expect(page.locator("#storage")).to_be_hidden()
    reload_page(page)
    assert page.locator("article").count() == 3


def test_saved_photos_keep_their_own_time_and_position(page, sample, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {36867: "2026:07:10 08:30:00", 36881: "+03:00"}
    exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: (1.0, 30.0, 0.0), 3: "E", 4: (30.0, 15.0, 0.0)}
    image = Image.open(sample / f"images/{HEALTHY}/00.png")
    image.save(tmp_path / "exif.jpg", exif=exif)
    image.save(tmp_path / "plain.jpg")
    os.utime(tmp_path / "plain.jpg", (1e9, 1e9))
    page.context.grant_permissions(["geolocation"])
    page.context.set_geolocation({"latitude": 50, "longitude": 50})
    # Chrome before 112 rejects `imageOrientation: "from-image"`.
    page.workers[0].evaluate(
        """() => {
        const decode = createImageBitmap;
        self.createImageBitmap = (file, options) => decode(options ? undefined : file);
    }"""
    )
    page.get_by_label("Record where").check()
    for name in ("exif.jpg", "plain.jpg"):
        add_photos(page, tmp_path / name)
        page.locator("#next").click()
    assert [(row["time"], row["latitude"]) for row in download_log(page, tmp_path)] == [
        ("2026-07-10T05:30:00.000Z", "-1.5"),
        ("2001-09-09T01:46:40.000Z", ""),
    ]

    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Karachi"})
    page.evaluate("Date.now = () => Date.parse('2026-07-10T22:00Z')")
    with page.expect_download() as download:
        page.locator("#download").click()
    assert download.value.suggested_filename == "kcotton-2026-07-11.zip"


def test_hosted_page_installs_and_works_offline(run, phone, sample):
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=run / "export")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        phone.goto(f"http://127.0.0.1:{server.server_port}/web/")
        phone.evaluate("navigator.serviceWorker.ready")
        manifest = phone.context.new_cdp_session(phone).send("Page.getAppManifest")
        assert manifest["errors"] == []
        assert "standalone" in manifest["data"]
        server.shutdown()
    phone.reload()
    expect(phone.locator("#status")).to_contain_text("Ready")
    add_photos(phone, sample / f"images/{BLIGHT}/00.png")
    assert phone.locator("article").count() == 1
    assert "Apache License" in (run / "export/web/LICENSE-LiteRT.txt").read_text("utf-8")


def test_oversized_model_is_rejected_with_advice(own_run, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_MODEL_MB", 0.01)
    with pytest.raises(kcotton.KcottonError, match="Distil it"):
        kcotton.export(own_run, "web")
    assert not (own_run / "export").exists()
