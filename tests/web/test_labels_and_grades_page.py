"""The served and the offline page, with models that give several labels or a grade."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import TINY
from page_helpers import add_photos, download_log, serve_in_thread
from toy_tasks import SCHEMA_SETTINGS

import kcotton
from kcotton.web.server import build_app

expect = pytest.importorskip("playwright.sync_api").expect


def assert_log_matches_predict(page, run, files, directory):
    expect(page.locator("#status")).to_contain_text("Ready")
    add_photos(page, *files)
    logged, expected = download_log(page, directory), kcotton.predict(run, files)
    assert any(item.label for item in expected)
    assert [(row["answer"], row["answer_grade"]) for row in logged] == [
        (item.label or "not_sure", item.grade_name or "") for item in expected
    ]
    assert {(row["label"], row["grade"]) for row in logged} == {("", "")}
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    return expected


def test_served_page_corrects_labels_and_grade(phone, exported_tasks, toy_tasks, tmp_path):
    model = exported_tasks("labels_grade") / "export/model.tflite"
    with serve_in_thread(build_app(model, None)) as address:
        phone.goto(address)
        assert_log_matches_predict(phone, model, sorted(toy_tasks.glob("new/0[0-3].png")), tmp_path)
    leaf = phone.locator("article").first
    for name in ("Healthy", "Rust", "Mildew"):
        leaf.get_by_role("checkbox", name=name).check()
    leaf.get_by_label("Is the grade right?").select_option("2")
    expect(leaf.locator("h3")).to_have_text("Leaf 4: Mildew · Rust · Grade 2")
    expect(leaf.get_by_role("checkbox", name="Healthy")).not_to_be_checked()
    expect(phone.locator(".tally li")).to_have_text(["Mildew: 1", "Rust: 1"])
    row = download_log(phone, tmp_path)[-1]
    assert (row["label"], row["grade"]) == ("mildew; rust", "2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema_name", "precision"),
    [("labels_grade", "int8"), ("grade", "float32"), ("class_grade", "float16")],
)
def test_offline_and_served_pages_show_heatmaps(schema_name, precision, phone, toy_tasks, tmp_path):
    run, files = tmp_path / "run", sorted(toy_tasks.glob("new/*.png"))
    settings = TINY | SCHEMA_SETTINGS[schema_name] | {"model.hidden": [], "split.folds": 0}
    kcotton.run("quick", toy_tasks / f"{schema_name}.csv", run, settings=settings, until="evaluate")
    kcotton.export(run, "web", precision=precision)
    tensors = Interpreter(str(run / "export/model.tflite")).get_tensor_details()
    assert np.int8 not in {tensor["dtype"] for tensor in tensors if "decision/" in tensor["name"]}
    with serve_in_thread(build_app(run, None)) as address:
        for url in ((run / "export/web/index.html").as_uri(), address):
            phone.goto(url)
            expected = assert_log_matches_predict(phone, run, files, tmp_path)
            diseased = [item for item in expected if item.label and not item.is_healthy]
            assert phone.locator(".scale").count() == sum(
                len(item.labels) or 1 for item in diseased
            )
