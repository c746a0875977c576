"""Every label schema through every interface.

The reference is the saved Keras model's raw output, decoded here by the documented rules, so each
cell compares an interface with something that it does not share code with.
"""

import csv
import functools
import json
import re
import shutil
from collections import Counter
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import read_rows, run_command
from page_helpers import add_photos, download_log, serve_in_thread
from PIL import Image
from review_helpers import open_page, wait_until_ready
from sklearn.metrics import cohen_kappa_score, f1_score
from toy_tasks import (
    GRADES,
    NEW_PHOTO_COUNT,
    SCHEMA_SETTINGS,
    ToyRow,
    list_toy_rows,
    write_toy_table,
)

import kcotton
from kcotton.api.labelling import open_review
from kcotton.image.decoding import Preprocessor
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.environment import read_environment
from kcotton.web.review import build_review_app
from kcotton.web.server import build_app

pytestmark = pytest.mark.usefixtures("fast_runs")

NEW_ROWS = list_toy_rows("new", NEW_PHOTO_COUNT)
CLASSES = {
    "labels_grade": ["mildew", "rust"],
    "grade": [],
    "labels": ["mildew", "rust"],
    "class_grade": ["healthy", "mildew", "mildew_and_rust", "rust"],
}


def parametrize_schemas(*default_names):
    """Run a test for every schema, in the slow tier unless it is among `default_names`."""
    parameters = [
        pytest.param(name, marks=[] if name in default_names else [pytest.mark.slow])
        for name in SCHEMA_SETTINGS
    ]
    return pytest.mark.parametrize("case", parameters, indirect=True)


class Case(NamedTuple):
    """A schema's run, and the unlabelled photos."""

    name: str
    run: object
    files: tuple

    @property
    def classes(self):
        return CLASSES[self.name]

    @property
    def is_multi_label(self):
        return self.name.startswith("labels")

    @property
    def has_grades(self):
        return self.name != "labels"

    def get_label(self, row):
        """Return the label cell of the `ToyRow` `row`, or None if the schema has no labels."""
        separator = "; " if self.is_multi_label else "_and_"
        return (separator.join(row.labels) or "healthy") if self.classes else None

    def get_grade(self, row):
        return row.grade if self.has_grades else None

    def get_text(self, row):
        return format_text(self.get_label(row), self.get_grade(row))


class Answer(NamedTuple):
    """The reference for one photo. `label` and `grade` ignore abstention."""

    is_sure: bool
    label: str | None
    grade: str | None
    probabilities: np.ndarray
    grade_probabilities: np.ndarray

    @property
    def diseases(self):
        return [name for name in (self.label or "healthy").split("; ") if name != "healthy"]

    @property
    def displayed_label(self):
        return (self.label or f"grade {self.grade}") if self.is_sure else None


def format_text(label, grade):
    return "; ".join(filter(None, (label, grade and f"grade {grade}")))


def read_pixels(files):
    return np.stack([Preprocessor(96).read(file) for file in files]).astype("float32")


@functools.cache
def compute_answers(case):
    model = keras.saving.load_model(case.run / "model.keras")
    thresholds = RunDirectory(case.run).read_training().task.thresholds
    answers = []
    for scores in keras.ops.convert_to_numpy(model(read_pixels(case.files))):
        probabilities, grades = np.split(scores[:-1] / (1 - scores[-1]), [len(case.classes)])
        label = None
        if case.is_multi_label:
            label = "; ".join(np.array(case.classes)[probabilities >= thresholds]) or "healthy"
        elif case.classes:
            label = case.classes[probabilities.argmax()]
        grade = GRADES[(grades.cumsum() < 0.5).sum()] if case.has_grades else None
        answers.append(Answer(scores[-1] == 0, label, grade, probabilities, grades))
    # Otherwise an interface that always abstains, or always gives one answer, would agree.
    assert len({answer[1:3] for answer in answers if answer.is_sure}) >= 3
    return answers


@pytest.fixture
def case(request, trained_tasks, toy_tasks):
    files = tuple(toy_tasks / row.path for row in NEW_ROWS)
    return Case(request.param, trained_tasks(request.param), files)


def assert_entries_match(entries, case):
    """Compare predictions, as the dictionaries that `predict --json` prints, with the reference."""
    for entry, answer in zip(entries, compute_answers(case), strict=True):
        assert entry["label"] == answer.displayed_label
        assert entry["labels"] == (answer.diseases if answer.is_sure else None)
        assert list(entry["probabilities"]) == case.classes
        np.testing.assert_allclose(
            list(entry["probabilities"].values()), answer.probabilities, atol=2e-3
        )
        if case.has_grades and answer.is_sure:
            assert entry["grade"] == int(answer.grade)
            expected_grade = answer.grade_probabilities @ np.arange(len(GRADES))
            assert entry["expected_grade"] == pytest.approx(expected_grade, abs=5e-3)
        else:
            assert entry.get("grade") is None


def assert_outputs_match(outputs, case):
    """Compare the named outputs of an exported file, one photo each, with the reference."""
    for output, answer in zip(outputs, compute_answers(case), strict=True):
        expected = {name: getattr(answer, name) for name in Answer._fields[-2:]}
        expected = {name: values for name, values in expected.items() if len(values)}
        assert set(output) == {*expected, "not_sure"}
        assert (np.ravel(output["not_sure"])[0] == 0) == answer.is_sure
        for name, values in expected.items():
            np.testing.assert_allclose(output[name][0], values, atol=2e-3)


def record_true_labels(case, session):
    """Decide every unlabelled photo of `session`, and return the guess on each card by index."""
    guesses = {}
    while cards := session.get_state("new").cards:
        index = int(re.search(r"(\d+)\.png", cards[0].files[0])[1])
        row, guesses[index] = NEW_ROWS[index], cards[0].guess
        session.record_decision(cards[0].id, case.get_label(row), case.get_grade(row))
    return guesses


def open_session(case, table):
    return open_review(case.run, [str(case.files[0].parent)], table, read_environment())


def assert_survey_matches(summary, labels, grades, case):
    """Compare a plot's `summary` with each of its plants' label cell and grade."""
    counts = Counter(name for label in labels if label for name in label.split("; "))
    incidence = {name: estimate["value"] for name, estimate in summary["incidence"].items()}
    assert incidence == pytest.approx(
        {name: counts[name] / len(labels) for name in case.classes}, abs=1e-4
    )
    is_diseased = [
        label != "healthy" if case.classes else grade != "0"
        for label, grade in zip(labels, grades, strict=True)
    ]
    assert summary["any_disease"]["value"] == pytest.approx(np.mean(is_diseased), abs=1e-4)
    if case.has_grades:
        expected_index = np.mean(list(map(int, grades))) / int(GRADES[-1])
        assert summary["disease_index"]["value"] == pytest.approx(expected_index, abs=1e-4)
    else:
        assert summary.get("disease_index") is None


@parametrize_schemas("labels_grade", "grade")
def test_split_has_every_label_and_grade_in_every_fold(case):
    images = {row.path: row for row in RunDirectory(case.run).read_audit().images}
    rows = list_toy_rows()
    assert {path: row.label for path, row in images.items()} == {
        row.path: case.get_text(row) for row in rows
    }
    splits_by_unit = {(row.unit, row.split, row.fold) for row in images.values()}
    assert len(splits_by_unit) == len({row.unit for row in images.values()})
    for part in {*case.classes, *(f"grade {grade}" for grade in GRADES if case.has_grades)}:
        members = [row for row in images.values() if part in row.label.split("; ")]
        fold_counts = Counter(row.fold for row in members if row.fold >= 0)
        assert len(fold_counts) == 3, part
        assert max(fold_counts.values()) - min(fold_counts.values()) <= 2, part


@parametrize_schemas("labels_grade", "grade")
def test_report_matches_scikit_learn_on_its_own_predictions(case):
    metrics = json.loads((case.run / "metrics.json").read_text())["cv"]
    page = (case.run / "report.html").read_text(encoding="utf-8").lower()
    rows = read_rows(case.run / "predictions.csv")
    truth = {row.path: row for row in list_toy_rows()}
    if case.classes:
        true_labels = [case.get_label(truth[row["path"]]) for row in rows]
        assert [row["label"] for row in rows] == true_labels
        true, predicted = (
            np.array([np.isin(case.classes, row[heading].split("; ")) for row in rows])
            for heading in ("label", "predicted")
        )
        expected_f1 = f1_score(true, predicted, average="macro")
        assert metrics["macro_f1"] == pytest.approx(expected_f1, abs=1e-4)
        exact_match = metrics["exact_match" if case.is_multi_label else "accuracy"]
        assert exact_match == pytest.approx((true == predicted).all(axis=1).mean(), abs=1e-4)
        assert all(name in page for name in case.classes)
    if case.has_grades:
        true = np.array([int(truth[row["path"]].grade) for row in rows])
        predicted = np.array([int(row["predicted_grade"]) for row in rows])
        expected = {
            "accuracy": np.mean(true == predicted),
            "within_one": np.mean(abs(true - predicted) <= 1),
            "mean_error": np.mean(abs(true - predicted)),
            "quadratic_kappa": cohen_kappa_score(true, predicted, weights="quadratic"),
        }
        reported = {name: metrics["grade"][name] for name in expected}
        assert reported == pytest.approx(expected, abs=1e-4)
        assert "within one grade" in page


@parametrize_schemas("grade")
def test_predict_command_matches_keras(case, exported_tasks):
    arguments = "predict", exported_tasks(case.name), *case.files
    assert_entries_match(json.loads(run_command(*arguments, "--json").stdout), case)
    rows = csv.DictReader(run_command(*arguments, "--csv").stdout.splitlines())
    assert [(row["label"], row.get("grade") or None) for row in rows] == [
        (answer.displayed_label, answer.grade) if answer.is_sure else ("not_sure", None)
        for answer in compute_answers(case)
    ]


@parametrize_schemas("labels_grade")
def test_python_matches_keras(case):
    predictions = kcotton.load(case.run).predict([Image.open(file) for file in case.files])
    names = "label", "labels", "probabilities", "grade", "expected_grade"
    entries = [{name: getattr(item, name) for name in names} for item in predictions]
    assert_entries_match(entries, case)


@parametrize_schemas("labels_grade")
def test_explain_has_a_heatmap_for_each_predicted_disease(case, tmp_path):
    answers = compute_answers(case)
    index = max(
        (index for index, answer in enumerate(answers) if answer.is_sure),
        key=lambda index: (len(answers[index].diseases), answers[index].grade or ""),
    )
    result = kcotton.explain(case.run, case.files[index], "gradcam", out=tmp_path / "out")
    (photo,), answer = result["photos"], answers[index]
    assert photo["label"] == format_text(answer.label, answer.grade)
    directories = {photo["explained"]: photo["folder"], **(photo.get("other_targets") or {})}
    assert directories.keys() & set(case.classes) == set(answer.diseases)
    assert len(directories) == len(answer.diseases) + case.has_grades
    contents = {
        next((tmp_path / "out" / directory).glob("gradcam.*")).read_bytes()
        for directory in directories.values()
    }
    assert len(contents) == len(directories)
    assert not photo["empty"]


@parametrize_schemas("labels_grade", "grade")
def test_tflite_matches_keras(case, exported_tasks):
    interpreter = Interpreter(str(exported_tasks(case.name) / "export/model.tflite"))
    run_signature = interpreter.get_signature_runner()
    outputs = [run_signature(photo=pixels[None]) for pixels in read_pixels(case.files)]
    assert_outputs_match(outputs, case)


@parametrize_schemas("labels_grade")
def test_saved_model_matches_keras(case, exported_tasks):
    model = tf.saved_model.load(str(exported_tasks(case.name) / "export/saved_model"))
    assert_outputs_match([model.serve(pixels[None]) for pixels in read_pixels(case.files)], case)


@parametrize_schemas()
@pytest.mark.parametrize("is_offline", [False, True], ids=["served", "offline"])
def test_phone_page_and_log_match_keras(case, is_offline, exported_tasks, phone, tmp_path):
    from playwright.sync_api import expect

    run = exported_tasks(case.name)
    if is_offline:
        run = shutil.copytree(run, tmp_path / "run")
        kcotton.export(run, "web")
    with serve_in_thread(build_app(run / "export/model.tflite", None)) as address:
        phone.goto((run / "export/web/index.html").as_uri() if is_offline else address)
        expect(phone.locator("#status")).to_contain_text("Ready")
        for file in case.files:
            add_photos(phone, file)
            phone.get_by_text("Next plant").click()
        logged = download_log(phone, tmp_path)
    assert [(row["answer"], row.get("answer_grade") or None) for row in logged] == [
        (answer.displayed_label, answer.grade) if answer.is_sure else ("not_sure", None)
        for answer in compute_answers(case)
    ]
    kcotton.survey(run, tmp_path / "log.zip", out=tmp_path / "from_log")
    kcotton.survey(run, case.files[0].parent, out=tmp_path / "from_files")
    # A declined plant is imputed from the log's smaller JPEG, so only its abstention must agree.
    from_log, from_files = (
        [
            row["answer"] != "not_sure" and (row["answer"], row.get("disease_index"))
            for row in read_rows(tmp_path / name / "plants.csv")
        ]
        for name in ("from_log", "from_files")
    )
    assert len(from_log) == NEW_PHOTO_COUNT
    assert from_log == from_files


@parametrize_schemas("labels_grade")
def test_review_proposes_the_prediction_and_run_reads_its_table(case, toy_tasks, tmp_path):
    table, answers = tmp_path / "labels.csv", compute_answers(case)
    session = open_session(case, table)
    guesses = record_true_labels(case, session)
    # The saved model proposes the first batch, and probes propose the later ones.
    for index in list(guesses)[:10]:
        assert guesses[index] == format_text(answers[index].label, answers[index].grade)
    state = session.get_state()
    assert state.labeled_count == NEW_PHOTO_COUNT
    assert state.recent_correct == sum(
        guess == case.get_text(NEW_ROWS[index]) for index, guess in guesses.items()
    )
    audit = kcotton.audit(
        [toy_tasks / f"{case.name}.csv", table], settings=SCHEMA_SETTINGS[case.name]
    )
    assert Counter(row["label"] for row in audit["images"]) == Counter(
        map(case.get_text, [*list_toy_rows(), *NEW_ROWS])
    )


@parametrize_schemas("labels_grade")
def test_review_page_records_keys_and_taps(case, phone, tmp_path):
    from playwright.sync_api import expect

    table, row = tmp_path / "labels.csv", ToyRow("", ("mildew", "rust"), "2")
    keys = {"labels_grade": "abc2", "grade": "2", "labels": "123", "class_grade": "bc2"}[case.name]
    button_names = case.get_text(row).split("; ")
    with serve_in_thread(build_review_app(open_session(case, table))) as address:
        open_page(phone, address)
        for key in [*keys, *(["Enter"] if case.classes else [])]:
            phone.keyboard.press(key)
        expect(phone.locator("#progress")).to_contain_text("1 labelled")
        wait_until_ready(phone)
        for name in button_names:
            phone.locator("#choices").get_by_text(name, exact=True).click()
        if case.classes:
            phone.locator("#save").click()
        expect(phone.locator("#progress")).to_contain_text("2 labelled")
        assert phone.evaluate("document.documentElement.scrollWidth") <= 390
    assert [
        (cells.get("labels") or cells.get("label"), cells.get("grade"))
        for cells in read_rows(table)
    ] == [(case.get_label(row), case.get_grade(row))] * 2


@parametrize_schemas("grade")
def test_suggest_selects_the_photos_that_review_shows(case, tmp_path):
    table, directory = tmp_path / "labels.csv", case.files[0].parent
    session = open_session(case, table)
    card = session.get_state("new").cards[0]
    row = NEW_ROWS[list(map(str, case.files)).index(card.files[0])]
    session.record_decision(card.id, case.get_label(row), case.get_grade(row))
    paths = [item.path for item in kcotton.suggest(case.run, directory, 10, table)]
    assert len(set(paths) - set(card.files)) == 10
    assert paths[:3] == [item.files[0] for item in open_session(case, table).get_state().cards]


@parametrize_schemas("labels_grade")
def test_teach_adds_a_disease_and_applies_a_correction(case, toy_tasks, tmp_path):
    renamed = {("rust",): ("ferrugem",), ("mildew",): ("mites",)}
    rows = [row._replace(labels=renamed.get(row.labels, row.labels)) for row in NEW_ROWS]
    rows.append(ToyRow("images/01.png", ("rust",), "3"))
    rows = [row._replace(path=str(toy_tasks / row.path)) for row in rows]
    rows[3] = rows[3]._replace(grade="light")
    mapping = {"ferrugem": "rust"} if case.classes else {}
    mapping |= {"light": "1"} if case.has_grades else {}
    table = write_toy_table(tmp_path / "lesson.csv", rows, case.name)
    result = kcotton.teach(
        case.run, table, tmp_path / "taught", mapping, settings={"train.epochs": 2}
    )

    new_classes = ["mites"] if case.classes else []
    teaching = result["teaching"]
    assert (teaching["added"], teaching["corrected"]) == (NEW_PHOTO_COUNT, 1)
    assert teaching["new_classes"] == new_classes
    old, new = (RunDirectory(run).read_audit() for run in (case.run, tmp_path / "taught"))
    assert new.schema == old.schema
    expected = [
        *(row for row in list_toy_rows() if row.path != "images/01.png"),
        *(
            row._replace(labels=("mites",)) if row.labels == ("mildew",) else row
            for row in NEW_ROWS
        ),
        rows[-1],
    ]
    assert Counter(row.label for row in new.images) == Counter(map(case.get_text, expected))
    (prediction,) = kcotton.predict(tmp_path / "taught", case.files[0])
    assert list(prediction.probabilities) == sorted(case.classes + new_classes)
    assert list(prediction.grade_probabilities) == list(GRADES if case.has_grades else ())


@parametrize_schemas("labels_grade", "grade")
def test_survey_counts_the_predictions_and_then_the_review(case, exported_tasks, tmp_path):
    run, output_directory = exported_tasks(case.name), tmp_path / "survey"
    (plot := tmp_path / "plot").mkdir()
    answers = {}
    for file, row, answer in zip(case.files, NEW_ROWS, compute_answers(case), strict=True):
        if answer.is_sure:
            shutil.copy(file, plot)
            answers[row] = answer
    summary = kcotton.survey(run, plot, out=output_directory)["overall"]
    labels, grades = zip(*(answer[1:3] for answer in answers.values()), strict=True)
    assert_survey_matches(summary, labels, grades, case)

    table = tmp_path / "checked.csv"
    session = open_review(run, [], table, read_environment(), output_directory / "sample.csv")
    assert set(record_true_labels(case, session).values()) == {None}
    summary = kcotton.survey(run, plot, table, output_directory)["overall"]
    assert summary["checked"] == len(answers)
    labels, grades = (list(map(get, answers)) for get in (case.get_label, case.get_grade))
    assert_survey_matches(summary, labels, grades, case)
