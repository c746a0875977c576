import re
import shutil

import numpy as np
import pytest
from helpers import TINY, read_rows
from matplotlib import font_manager
from PIL import Image

import kcotton
from kcotton.evaluation.held_out import HeldOut, find_mistakes
from kcotton.image.overlay import encode_jpeg_data_url
from kcotton.recipe.loader import load_recipe
from kcotton.reporting import plots, tables, text
from kcotton.reporting.citations import collect_references
from kcotton.reporting.findings import compute_findings
from kcotton.reporting.heatmap_advice import recommend_method
from kcotton.reporting.pages import _templates, render_template
from kcotton.storage.run_directory import RunDirectory
from kcotton.tasks.scores import MAYBE_DAMAGED, REASONS, TOO_FAR, UNFAMILIAR, Scores
from kcotton.tasks.single_label import SingleLabelTask
from kcotton.xai.ranking import rank_methods
from kcotton.xai.records import ExplainedPhoto, Explanations

CLASSES = [
    f"synthetic_{name}" for name in ("bacterial_blight", "curl_virus", "fusarium_wilt", "healthy")
]


def create_held_out(probabilities, labels, not_sure=0.0, classes=CLASSES):
    count = len(labels)
    not_sure = np.broadcast_to(not_sure, count)[:, None]
    values = np.hstack([np.array(probabilities) * (1 - not_sure), not_sure])
    scores = Scores(values, task=SingleLabelTask(classes=classes))
    indices, names = np.arange(count), np.arange(count).astype(str)
    return HeldOut(names, scores, np.array(labels), indices, indices, indices, names, names, None)


def test_only_confident_predictions_flag_labels():
    weak, confident = np.full(18, 0.74 / 17), np.full(18, 0.1 / 17)
    weak[1], confident[1] = 0.26, 0.9
    held_out = create_held_out(
        [weak, confident, confident], [0, 0, 0], [0, 0, UNFAMILIAR], list(map(str, range(18)))
    )
    actual = {item.path: item.likely_wrong_label for item in find_mistakes(held_out)}
    assert actual == {"0": False, "1": True, "2": False}


def test_abstention_table_counts_each_reason(trained):
    run_directory = RunDirectory(trained)
    labels, levels = [0, 0, 3, 3, 3], [0, MAYBE_DAMAGED, MAYBE_DAMAGED, TOO_FAR, 0]
    findings = compute_findings(
        run_directory.read_audit(),
        run_directory.read_evaluation(),
        create_held_out(np.eye(4)[labels], labels, levels),
        ["synthetic_healthy"],
    )
    assert tables.build_abstention_table(findings).rows == [
        [REASONS[MAYBE_DAMAGED], 2, 0.4, 1],
        [REASONS[TOO_FAR], 1, 0.2, 1],
    ]


def test_findings_grade_model_and_report_false_healthy_rate(trained):
    run_directory = RunDirectory(trained)
    audit, evaluation = run_directory.read_audit(), run_directory.read_evaluation()
    labels = np.repeat(range(4), 50)
    answers = np.where(np.arange(200) < 20, 3, labels)

    def compute_findings_at(accuracy):
        intervals = {"photo_accuracy": (accuracy - 0.04, accuracy + 0.04)}
        cv = evaluation.cv.model_copy(update={"photo_accuracy": accuracy, "intervals": intervals})
        real = evaluation.model_copy(update={"synthetic": False, "cv": cv})
        return compute_findings(
            audit, real, create_held_out(np.eye(4)[answers], labels), ["synthetic_healthy"]
        )

    assert compute_findings_at(0.485).grade == "poor"
    actual = compute_findings_at(0.9)
    assert actual.grade == "care"
    assert actual.called_healthy == (150, pytest.approx(20 / 150), 0)
    assert actual.confusions == [("synthetic_bacterial_blight", "synthetic_healthy", 20, 0.4)]
    assert any("Add photos of synthetic_bacterial_blight" in step for step in actual.next_steps)


def test_metrics_match_answers_csv(trained):
    main, scored = RunDirectory(trained).read_evaluation().main, read_rows(trained / "answers.csv")
    assert np.mean([row["answer"] != "not_sure" for row in scored]) == pytest.approx(main.coverage)
    assert len({row["unit"] for row in scored}) == main.groups


def test_run_writes_paper_files(trained, tmp_path):
    names = {file.name for file in (trained / "paper").iterdir()}
    assert {"confusion-matrix.svg", "roc.pdf", "classes.csv", "metrics.tex"} <= names
    methods = (trained / "paper/methods.md").read_text()
    assert all(part in methods for part in ("40 distinct", "3-fold", "keras 3."))
    assert "He et al." in str(
        collect_references(load_recipe("concat", {"model.backbones": "resnet18"}), False)
    )
    tables.Table({"Class": str}, [["=a_b & 5%"]]).save(tmp_path, "t")
    assert r"=a\_b \& 5\% \\" in (tmp_path / "t.tex").read_text()
    assert read_rows(tmp_path / "t.csv") == [{"Class": "'=a_b & 5%"}]


def test_report_fits_phone_viewport_and_anchors_resolve(exported, phone):
    phone.goto((exported / "report.html").as_uri())
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390
    page = phone.content()
    assert set(re.findall('href="#(\\w+)', page)) <= set(re.findall('id="(\\w+)', page))
    assert page.index('id="results"') < page.index('id="photos"')
    assert phone.locator(".chart").count() == phone.locator(".chart figcaption").count() > 0
    hint_heights = phone.evaluate(
        """[...document.querySelectorAll(".wide")].map(box =>
        [box.scrollWidth > box.clientWidth, getComputedStyle(box, "::before").height != "0px"])"""
    )
    assert {tuple(pair) for pair in hint_heights} == {(True, True), (False, False)}


def test_enlarged_photo_has_caption_and_closes(phone):
    gray = encode_jpeg_data_url(Image.new("RGB", (8, 8), "gray"))
    source = """{% extends "page.html" %}{% block content %}
    {% import "parts.html" as parts with context %}<div class="photos">
    {% for name in "abcdefgh" %}{{ parts.render_photo(url, name ~ ".jpg") }}{% endfor %}
    </div>{% endblock %}"""
    phone.set_content(render_template(_templates.from_string(source), title="", url=gray)[0])
    enlarged = phone.locator(":popover-open")
    for close in (lambda: phone.keyboard.press("Escape"), lambda: phone.mouse.click(300, 350)):
        phone.get_by_label("Enlarge a.jpg").click()
        assert enlarged.inner_text().startswith("a.jpg")
        assert enlarged.bounding_box()["width"] == 390
        close()
        assert enlarged.count() == 0


def test_verdict_is_saved_and_matches_page_methods_and_terminal(trained):
    run_directory = RunDirectory(trained)
    evaluation, page = run_directory.read_evaluation(), (trained / "report.html").read_text()
    verdict, methods = evaluation.verdict, (trained / "paper/methods.md").read_text()
    assert f"<h2>{verdict.headline}</h2>" in page
    assert f"answers for {evaluation.main.photo_coverage:.1%} of the photos" in page
    assert text.format_verdict(evaluation).endswith(f"Next: {verdict.next_steps[0]}")
    summary = text.format_audit_summary(run_directory.read_audit())
    assert all(f"{verdict.split_groups} groups" in output for output in (page, methods, summary))
    assert verdict.training_files == 36
    assert "trained on the 36 training and validation files" in methods
    assert "(s)" not in page


def test_pdf_shows_number_if_no_font_has_the_name(tmp_path, monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    chart = plots.plot_confusion_matrix(np.eye(2), ["झुलसा", "rust"])
    chart.save(tmp_path, "matrix")
    assert "1. झुलसा" in (tmp_path / "matrix.svg").read_text(encoding="utf-8")
    assert [label.get_text() for label in chart._figure.axes[0].get_yticklabels()] == [
        "1",
        "2. rust",
    ]
    assert b"LastResort" not in (tmp_path / "matrix.pdf").read_bytes()


def create_explanations(count, margin, masks=None):
    """`gradcam` leads `centre` by `margin`, and both lead `random`."""
    rng, photos = np.random.default_rng(0), []
    for group in range(count):
        means = {"gradcam": 0.3 + margin, "centre": 0.3, "random": 0}
        scores = {key: {"faithfulness": rng.normal(mean, 0.05)} for key, mean in means.items()}
        if group < 2:
            scores["scorecam"] = {"faithfulness": 0.99}
        photos.append(ExplainedPhoto.model_construct(group=group, scores=scores, empty=[]))
    ranking = rank_methods(photos, [*means, "scorecam"])
    return Explanations.model_construct(**dict(ranking), masks=masks, photos=photos)


def test_heatmap_ranking_requires_enough_photos():
    assert "not ranked" in recommend_method(create_explanations(5, 0.5)).text
    assert recommend_method(create_explanations(12, 0.5)).text.startswith("Believe gradcam")
    assert recommend_method(create_explanations(12, 0)).text.startswith(
        "Use gradcam, as a rough guide"
    )


def test_method_with_too_few_photos_shows_no_scores():
    explanations = create_explanations(12, 0.5)
    assert tables.build_heatmap_score_table(explanations).rows[-1][:3] == ["scorecam", 2, None]
    assert "0.99" not in text.format_method_table(explanations)


def test_synthetic_masks_are_disclosed_in_tables_and_terminal():
    explanations = create_explanations(12, 0.5, "synthetic")
    assert "masks are synthetic" in text.format_explain_summary(explanations)
    titles = tables.get_score_titles(explanations)
    mask_scores = ("pointing_game", "iou", "auc", "localisation", "mean")
    assert all("synthetic" in titles[key].lower() for key in mask_scores)


def test_heatmap_report_with_masks_recommends_method(trained, sample, tmp_path):
    photos = [sample / f"images/synthetic_{item}" for item in ("bacterial_blight", "fusarium_wilt")]
    result = kcotton.explain(
        trained, photos, "detail", sample / "masks", tmp_path, settings={"explain.steps": 0}
    )
    assert result["ranked_by"] == "mean"
    assert result["methods"]["detail"]["beats_controls"]
    assert "Believe detail" in (tmp_path / "report.html").read_text()


def test_compare_uses_shared_photos(trained, leaves, tmp_path):
    (leaves / "synthetic_healthy/00.png").unlink()
    (leaves / "synthetic_healthy/01.png").rename(leaves / "synthetic_healthy/renamed.png")
    untrained = TINY | {"train.epochs": 1, "train.rate": 1e-9}
    kcotton.run("concat", leaves, tmp_path / "weak", settings=untrained, until="evaluate")
    same = shutil.copytree(trained, tmp_path / "same")
    result = kcotton.compare([tmp_path / "weak", trained, same], tmp_path / "out.html")
    actual = [(item["name"], item["verdict"], item["shared_photos"]) for item in result["runs"][1:]]
    assert actual == [("same", "can't tell", 40), ("weak", "worse", 39)]
    assert "weak is worse than trained" in (tmp_path / "out.html").read_text()
    for file in (same / "report.html", same / "metrics.json"):
        with pytest.raises(kcotton.KcottonError, match="would be lost"):
            kcotton.compare([trained, same], file)
