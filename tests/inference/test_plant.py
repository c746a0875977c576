import itertools
import json
import shutil
import subprocess

import numpy as np
import pytest

from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.inference.named_outputs import join_outputs, split_scores
from kcotton.inference.plant import combine_predictions
from kcotton.inference.prediction import REJECTED_BY_OFFICER, UNDECIDED, Prediction
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import (
    ADVICE,
    AMBIGUOUS,
    MAYBE_DAMAGED,
    NOT_MEASURED,
    REASONS,
    TOO_FAR,
    UNFAMILIAR,
    Scores,
)
from kcotton.web.page import STATIC, create_decoder_settings

CLASSES = ["healthy", "rust", "wilt"]
REASON_BY_KEY = {
    "ambiguous": REASONS[AMBIGUOUS],
    "maybe_damaged": REASONS[MAYBE_DAMAGED],
    "unfamiliar": REASONS[UNFAMILIAR],
    "too_far": REASONS[TOO_FAR],
    "something_else": REJECTED_BY_OFFICER,
    "undecided": UNDECIDED,
}
GRADES = ("0", "1", "3", "5")
TASKS = {
    "labels": create_task(LabelSchema(kind="multi_label"), CLASSES[1:], [0.3, 0.45]),
    "labels_grade": create_task(
        LabelSchema(kind="multi_label", grades=GRADES), CLASSES[1:], [0.3, 0.45]
    ),
    "class_grade": create_task(LabelSchema(grades=GRADES), CLASSES),
    "grade": create_task(LabelSchema(kind="grade_only", grades=GRADES), []),
    "named_grade": create_task(
        LabelSchema(kind="grade_only", grades=("mild", "moderate", "severe")), []
    ),
}
requires_node = pytest.mark.skipif(not shutil.which("node"), reason="requires Node.js")


def run_javascript(script, directory):
    """Return the JSON that `script` prints. It may call the page's decoder and plant rule."""
    for name in ("plant.js", "scores.js"):
        shutil.copy(STATIC / name, directory)
    (directory / "package.json").write_text('{"type": "module"}')
    imports = (
        'import { diagnosePlant } from "./plant.js"; import { decodeOutputs } from "./scores.js";'
    )
    process = subprocess.run(
        ["node", "--input-type=module"],
        input=imports + script,
        cwd=directory,
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    return json.loads(process.stdout)


def create_leaf(outcome, confidence=0.9):
    """Return a prediction whose `outcome` is a class or a key of `REASON_BY_KEY`."""
    label = outcome if outcome in CLASSES else None
    probabilities = dict.fromkeys(CLASSES, (1 - confidence) / 2) | {label or "healthy": confidence}
    return Prediction("", label, probabilities, REASON_BY_KEY.get(outcome))


@pytest.mark.parametrize(
    ("leaves", "expected"),
    [
        ("healthy healthy maybe_damaged", "healthy"),
        ("healthy " * 7 + "ambiguous", "healthy"),
        ("healthy unfamiliar too_far", "healthy"),
        ("healthy " * 7 + "rust", "rust"),
        ("rust wilt wilt something_else", "wilt"),
        ("healthy maybe_damaged", "undecided"),
        ("healthy healthy ambiguous", "undecided"),
        ("healthy maybe_damaged maybe_damaged", "undecided"),
        ("maybe_damaged maybe_damaged too_far", "maybe_damaged"),
        ("unfamiliar too_far", "too_far"),
        ("healthy healthy something_else", "something_else"),
    ],
)
def test_plant_rule(leaves, expected):
    plant = combine_predictions(map(create_leaf, leaves.split()), ["healthy"])
    assert (plant.label or plant.reason) == REASON_BY_KEY.get(expected, expected)
    assert bool(plant.advice) == (expected not in (*CLASSES, "something_else"))


def test_plant_probabilities_come_from_supporting_leaves():
    healthy, rust = create_leaf("healthy"), create_leaf("rust")
    damaged, unfamiliar = create_leaf("maybe_damaged", 0.7), create_leaf("unfamiliar", 0.1)
    for leaves, expected in (([healthy, healthy, rust], rust), ([damaged, unfamiliar], damaged)):
        assert combine_predictions(leaves, ["healthy"]).probabilities == expected.probabilities


def test_plant_requires_majority_without_healthy_class():
    rust, wilt, too_far = map(create_leaf, ["rust", "wilt", "too_far"])
    assert combine_predictions([rust, rust, wilt, too_far], []).label == "rust"
    assert combine_predictions([rust, wilt], []).reason == "the photos do not agree"


@pytest.mark.parametrize("level", REASONS)
def test_prediction_has_reason_and_advice_of_rounded_level(level):
    values = np.array([[1 - level, 0, 0, level]], "float16")
    prediction = Prediction.from_scores("", Scores(values), CLASSES)
    assert prediction.verdict == f"not sure, because {REASONS[level]}. {ADVICE[level]}"
    assert prediction.as_dict(with_severity=False)["advice"] == ADVICE[level]


def test_too_far_photo_has_its_own_severity_reason():
    scores = Scores(np.array([[1 - TOO_FAR, TOO_FAR]]), np.array([[NOT_MEASURED]]))
    assert scores.get_severity(0) == (None, REASONS[TOO_FAR])


@requires_node
def test_javascript_rule_matches_python(tmp_path):
    leaves = [(outcome, 0.9) for outcome in (*CLASSES, *REASON_BY_KEY) if outcome != "undecided"]
    leaves.append(("rust", 0.6))
    plants = [plant for size in (1, 2, 3, 4) for plant in itertools.product(leaves, repeat=size)]
    cases = list(itertools.product(plants, [[], ["healthy"], ["healthy", "wilt"]]))
    script = f"""
        const createLeaf = ([outcome, confidence]) => {{
            if (outcome === "something_else") return {{ label: "rust", confidence, checked: "?" }};
            if ({CLASSES}.includes(outcome)) return {{ label: outcome, confidence }};
            return {{ label: null, reason: outcome }};
        }};
        const cases = {json.dumps(cases)};
        const runCase = ([plant, healthy]) =>
            diagnosePlant(plant.map(createLeaf), {{ kind: "single_label", healthy }});
        console.log(JSON.stringify(cases.map(runCase)));
    """
    for (plant, healthy), actual in zip(cases, run_javascript(script, tmp_path), strict=True):
        expected = combine_predictions(itertools.starmap(create_leaf, plant), healthy)
        actual_reason = REASON_BY_KEY.get(actual["reason"])
        assert (actual["label"], actual_reason) == (expected.label, expected.reason), plant


def create_annotated_leaf(task, outcome):
    """Return a prediction whose `outcome` is a canonical text or a key of `REASON_BY_KEY`."""
    leaf = Prediction(
        "",
        None,
        dict.fromkeys(task.classes, 0.5),
        REASON_BY_KEY.get(outcome),
        grade_probabilities=dict.fromkeys(task.schema.grades, 0.25),
        schema=task.schema,
    )
    return leaf if leaf.reason else leaf.with_annotation(task.schema.parse_annotation(outcome))


@pytest.mark.parametrize(
    ("task_name", "outcomes", "expected"),
    [
        ("labels", "wilt, healthy, rust, ambiguous", (["rust", "wilt"], None, None)),
        ("labels", "healthy, healthy, maybe_damaged", ([], None, None)),
        ("labels", "healthy, maybe_damaged", (None, None, None)),
        ("labels_grade", "rust; grade 1, wilt; grade 5, too_far", (["rust", "wilt"], 3, 3)),
        ("labels_grade", "healthy; grade 0, " * 3 + "rust; grade 1", (["rust"], 1, 0.25)),
        ("class_grade", "rust; grade 1, rust; grade 3", (["rust"], 3, 2)),
        ("grade", "grade 0, grade 0", ([], 0, 0)),
        ("grade", "grade 0, ambiguous", (None, None, None)),
        ("named_grade", "grade mild, grade severe, ambiguous", ([], "moderate", 1)),
    ],
)
def test_plant_has_union_of_labels_and_mean_grade(task_name, outcomes, expected):
    leaves = [create_annotated_leaf(TASKS[task_name], outcome) for outcome in outcomes.split(", ")]
    plant = combine_predictions(leaves, ["healthy"] if task_name == "class_grade" else [])
    assert (plant.labels, plant.grade, plant.expected_grade) == expected


def test_prediction_formats_labels_and_grade():
    task = TASKS["labels_grade"]
    scores = Scores(np.array([[0.35, 0.9, 0, 0.4, 0.2, 0.4, 0]]), task=task)
    prediction = Prediction.from_scores("", scores, task.classes)
    assert prediction.verdict == "rust (35%); wilt (90%); grade 3 (expected 3.0)"
    assert prediction.annotation == Annotation(("rust", "wilt"), "3")
    fields = prediction.as_dict(with_severity=False)
    assert (fields["label"], fields["labels"], fields["grade"]) == (
        "rust; wilt",
        ["rust", "wilt"],
        3,
    )


@requires_node
@pytest.mark.parametrize("task_name", TASKS)
def test_javascript_decodes_outputs_and_combines_leaves_like_python(task_name, tmp_path):
    task, rng = TASKS[task_name], np.random.default_rng(0)
    healthy = ["healthy"] if "healthy" in task.classes else []
    levels = rng.choice([0] * 8 + [*REASONS], (200, 1))
    probabilities = task.compute_probabilities(rng.normal(-1, 2, (200, task.logit_count)))
    outputs = split_scores(np.hstack([probabilities * (1 - levels), levels]), task)
    leaves = [
        Prediction.from_scores("", row, task.classes, healthy)
        for row in join_outputs(outputs, task).split_rows()
    ]
    plants = [rng.choice(200, rng.integers(1, 5)).tolist() for _ in range(400)]
    rows = [{name: outputs[name][row].tolist() for name in outputs} for row in range(200)]
    script = f"""
        const settings = {json.dumps(create_decoder_settings(task, healthy))};
        const leaves = {json.dumps(rows)}.map((row) => decodeOutputs(row, settings));
        const plants = {plants}.map((rows) => rows.map((row) => leaves[row]));
        const answers = plants.map((plant) => diagnosePlant(plant, settings.task));
        console.log(JSON.stringify([...leaves, ...answers]));
    """
    combined = [combine_predictions([leaves[row] for row in rows], healthy) for rows in plants]
    answers = run_javascript(script, tmp_path)
    assert [
        (answer["label"], answer.get("grade"), REASON_BY_KEY.get(answer.get("reason")))
        for answer in answers
    ] == [(expected.label, expected.grade_name, expected.reason) for expected in leaves + combined]
    assert [answer.get("expectedGrade") for answer in answers[:200]] == pytest.approx(
        [leaf.expected_grade for leaf in leaves]
    )
