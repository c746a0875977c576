import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows
from PIL import Image

import kcotton
from kcotton.datasets.dataset import Design
from kcotton.datasets.label_schema import LabelSchema
from kcotton.image.decoding import Preprocessor
from kcotton.inference.predictor import Predictor
from kcotton.surveying import copies
from kcotton.surveying.grades import DiseaseIndexEstimator, compute_grade_scores
from kcotton.surveying.records import Assessment, Plant
from kcotton.surveying.tables import write_rows
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import AMBIGUOUS, SURE, UNFAMILIAR, Scores

GRADES = ("0", "1", "2", "3", "4")
MULTI_LABEL = LabelSchema(kind="multi_label", grades=GRADES)
GRADE_ONLY = LabelSchema(kind="grade_only", grades=GRADES)
SINGLE_LABEL = LabelSchema(grades=GRADES)
LABELS = ["healthy", "miner", "rust", "miner; rust"]
LEVELS = [SURE, AMBIGUOUS, UNFAMILIAR]


class PixelPredictor(Predictor):
    """Reads the indices into `LABELS`, `GRADES` and `LEVELS` from a photo's three channels."""

    def __init__(self, schema):
        self.classes = schema.list_classes(LABELS[: 3 if schema == SINGLE_LABEL else 4])
        self.classes = [] if schema == GRADE_ONLY else self.classes
        self.healthy = [name for name in self.classes if name == "healthy"]
        self.task = create_task(schema, self.classes)
        self.preprocessor, self.measures_severity = Preprocessor(4), False

    def score(self, pixels):
        rows = []
        for label, grade, level in pixels[:, 0, 0].tolist():
            mask = [name in LABELS[label] for name in self.classes]
            probabilities = np.concatenate([mask, np.eye(len(GRADES))[grade]])
            rows.append([*probabilities * (1 - LEVELS[level]), LEVELS[level]])
        return Scores(np.array(rows), task=self.task)


@pytest.fixture
def survey(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "BATCH_SIZE", 1)
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(b"fake")

    def run_survey(schema, source="plots", checked=None):
        monkeypatch.setattr("kcotton.api.survey.open_predictor", lambda _: PixelPredictor(schema))
        result = kcotton.survey("model.tflite", source, checked, "out")
        index = result["plots"]["north"]["disease_index"]["value"]
        assert set(result.to_pandas()["disease_index"]) == {index}
        return result["overall"]

    return run_survey


def write_photo(name, label, grade, level=SURE):
    path = Path("plots/north", f"{name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    color = LABELS.index(label), grade, LEVELS.index(level)
    # The width makes each file distinct.
    Image.new("RGB", (4 + len(list(Path("plots").rglob("*"))), 4), color).save(path)
    return path.as_posix()


def write_checked(cells, headings=("label", "grade")):
    """Fill in the rows of `sample.csv` from the top."""
    rows = zip(read_rows(Path("out/sample.csv")), cells, strict=False)
    table = [{"path": row["path"], **dict(zip(headings, cell, strict=True))} for row, cell in rows]
    write_rows(Path("checked.csv"), table)
    return "checked.csv"


def get_values(summary):
    estimates = summary["incidence"] | {
        key: summary[key] for key in ("any_disease", "disease_index")
    }
    for estimate in estimates.values():
        assert 0 <= estimate["low"] <= estimate["value"] <= estimate["high"] <= 1
        assert estimate["low"] < estimate["high"]
    return {name: estimate["value"] for name, estimate in estimates.items()}


@pytest.mark.parametrize(
    ("schema", "incidence"), [(MULTI_LABEL, {"miner": 0.5, "rust": 0.75}), (GRADE_ONLY, {})]
)
def test_incidence_and_index_match_hand_calculation(survey, schema, incidence):
    write_photo("plant/a", "miner", 1)
    write_photo("plant/b", "rust", 3)
    write_photo("c", "miner; rust", 4)
    write_photo("d", "healthy", 0)
    write_photo("ambiguous", "rust", 1, AMBIGUOUS)
    write_photo("sky", "miner", 4, UNFAMILIAR)
    overall = survey(schema)
    expected = {**incidence, "any_disease": 0.75, "disease_index": (2 + 4 + 0 + 1) / 4 / 4}
    assert get_values(overall) == pytest.approx(expected)
    assert [overall[key] for key in ("plants", "declined", "unresolved")] == [5, 2, 1]
    row = read_rows(Path("out/plots.csv"))[0]
    assert (float(row["any_disease"]), float(row["disease_index"])) == (0.75, 7 / 16)
    assert Path("out/incidence.csv").read_text().startswith("plot,class,")


@pytest.mark.parametrize(
    ("schema", "headings", "cells", "incidence"),
    [
        (MULTI_LABEL, ("labels", "grade"), ("Rust, miner", "4.0"), {"miner": 0.5, "rust": 0.5}),
        (SINGLE_LABEL, ("label", "grade"), ("miner", 4), {"healthy": 0.5, "miner": 0.5, "rust": 0}),
        (GRADE_ONLY, ("grade",), ("Grade 4",), {}),
    ],
)
def test_checked_sample_corrects_labels_and_grades(survey, schema, headings, cells, incidence):
    for index in range(8):
        write_photo(index, "rust", 1)
    survey(schema)
    healthy_cells = ("healthy", "") if len(headings) == 2 else (0,)
    overall = survey(schema, checked=write_checked([cells, healthy_cells] * 2, headings))
    expected = {**incidence, "any_disease": 0.5, "disease_index": 0.5}
    assert get_values(overall) == pytest.approx(expected)
    assert (overall["checked"], overall["checked_grades"]) == (4, 4)


def test_table_of_only_labels_or_only_grades_corrects_that_part(survey):
    for index in range(4):
        write_photo(index, "rust", 1)
    survey(MULTI_LABEL)
    checked = write_checked([(0, 0), (1, 1)], ("miner", "rust"))
    values = get_values(survey(MULTI_LABEL, checked=checked))
    assert (values["miner"], values["disease_index"]) == (0.5, 0.25)
    values = get_values(survey(MULTI_LABEL, checked=write_checked([("", 3)] * 2)))
    assert (values["rust"], values["disease_index"]) == (1, 0.75)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("rust", 7), r"model's grades \(0, 1, 2, 3, 4\) in line 3"),
        (("rust", ""), "without the grade of line 3"),
        (("", 2), "without the label of line 3"),
        (("healthy; rust", 2), "both healthy and diseased in line 3"),
    ],
)
def test_invalid_checked_rows_are_refused(survey, cells, message):
    write_photo("a", "rust", 1)
    write_photo("b", "rust", 1)
    survey(MULTI_LABEL)
    with pytest.raises(kcotton.KcottonError, match=message):
        survey(MULTI_LABEL, checked=write_checked([("rust", 1), cells]))


@pytest.mark.parametrize(
    ("schema", "answer", "label", "incidence"),
    [
        (MULTI_LABEL, "miner; rust", "healthy", {"miner": 0.75, "rust": 0.75}),
        (GRADE_ONLY, "grade 2", "", {}),
    ],
)
def test_phone_log_gives_answers_labels_and_grades(survey, schema, answer, label, incidence):
    defaults = {"label": "", "grade": "", "plot": "north", "answer": answer, "answer_grade": 2}
    defaults |= {"confidence": 0.9, "severity": "", "model": "b5d54c39e66671c9"}
    corrections = [{}, {}, {"grade": 4}, {"label": label, "grade": "" if label else 0}]
    rows = [
        {"path": write_photo(index, "rust", 1), "group": index, **defaults, **correction}
        for index, correction in enumerate(corrections)
    ]
    write_rows(Path("log.csv"), rows)
    with zipfile.ZipFile("log.zip", "w") as archive:
        for path in ("log.csv", *(row["path"] for row in rows)):
            archive.write(path)
    overall = survey(schema, "log.zip")
    assert get_values(overall) == {**incidence, "any_disease": 0.75, "disease_index": 0.5}
    assert overall["relabelled"] == 2


@pytest.mark.parametrize(
    ("kind", "grades", "expected"),
    [
        ("grade_only", ("0", "1", "5", "10"), [0, 0.1, 0.5, 1]),
        ("grade_only", ("healthy", "mild", "severe"), [0, 0.5, 1]),
        ("multi_label", ("mild", "severe"), [0.5, 1]),
    ],
)
def test_grade_scores(kind, grades, expected):
    assert list(compute_grade_scores(LabelSchema(kind=kind, grades=grades)).values()) == expected


@pytest.mark.parametrize(("mean", "error_rate"), [(0.05, 0.1), (0.3, 0.4), (0.7, 0.4)])
def test_corrected_index_is_unbiased_and_covered(mean, error_rate):
    random, outcomes = np.random.default_rng(0), []
    for _ in range(400):
        truth = random.binomial(4, mean, 40) / 4
        predicted = np.minimum(truth + (random.random(40) < error_rate) / 4, 1)
        plants = [
            Plant(
                Design(),
                [],
                Assessment(None, None, None, None, disease_index=predicted[index]),
                weight=4,
                checked_index=truth[index] if index < 10 else None,
            )
            for index in range(40)
        ]
        estimate = DiseaseIndexEstimator(plants, GRADE_ONLY).estimate_index(plants, 1)
        outcomes.append((estimate.value - mean, estimate.low <= mean <= estimate.high))
    bias, coverage = np.mean(outcomes, axis=0)
    assert abs(bias) < 0.01
    assert coverage >= 0.93
