"""Selecting, reviewing and merging photos with several labels and grades, without a model."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import open_data, read_rows

from kcotton import KcottonError
from kcotton.active_learning.class_mapping import (
    check_schema,
    map_annotation,
    resolve_schema_labels,
)
from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.merge import merge_datasets
from kcotton.active_learning.pool import Pool
from kcotton.active_learning.selection import (
    PoolPredictions,
    predict_pool,
    select_informative_rows,
)
from kcotton.active_learning.session import ReviewSession
from kcotton.datasets.corrections import apply_corrections
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.inference.gallery import Gallery
from kcotton.utils.files import compute_file_digest

GRADES = ("0", "1", "2")
CLASSES = ["miner", "rust"]
LABELS_GRADE = LabelSchema(kind="multi_label", grades=GRADES)
LABELS = LabelSchema(kind="multi_label")
GRADE = LabelSchema(kind="grade_only", grades=GRADES)
CLASS_GRADE = LabelSchema(grades=GRADES)


def create_photos(texts):
    return [
        Photo(str(index), Path(str(index)), text, digest=str(index), source="station")
        for index, text in enumerate(texts)
    ]


def create_pool(embeddings, schema, gallery=None):
    row_ids = np.arange(len(embeddings))
    scores = SimpleNamespace(task=SimpleNamespace(schema=schema, classes=CLASSES))
    photos = create_photos([""] * len(embeddings))
    return Pool(photos, embeddings, scores, row_ids, row_ids, row_ids < 0, gallery)


def test_uncertainty_is_that_of_the_least_certain_label():
    probabilities = np.array([[1, 1], [0, 0], [0.95, 0.5], [0.9, 0.1]])
    predictions = PoolPredictions([], probabilities, None, LABELS)
    assert predictions.compute_uncertainty() == pytest.approx([0, 0, 1, 0.2])


def test_uncertainty_is_that_of_the_least_certain_grade_boundary():
    grades = np.array([[0, 1, 0], [0.5, 0.5, 0], [0.1, 0.7, 0.2]])
    predictions = PoolPredictions([], np.empty((3, 0)), grades, GRADE)
    assert predictions.compute_uncertainty() == pytest.approx([0, 1, 0.4])


def test_selection_prefers_photos_with_an_uncertain_label():
    pool = create_pool(np.random.default_rng(0).normal(size=(40, 16)), LABELS)
    probabilities = np.full((40, 2), 0.99)
    probabilities[30:, 1] = 0.55
    predictions = PoolPredictions([], probabilities, None, LABELS)
    assert min(select_informative_rows(pool, predictions, {"0": "rust"}, 3)) >= 30


def test_probes_learn_a_new_label_and_ignore_missing_grades():
    texts = ["healthy; grade 0", "miner; grade 1", "rust; grade 1", "miner; rust; grade 2"]
    embeddings = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 1, 1]], "float32")
    gallery = Gallery(texts * 5, np.tile(embeddings[:4], (5, 1)), [])
    pool = create_pool(np.tile(embeddings, (2, 1)), LABELS_GRADE, gallery)
    predictions = predict_pool(pool, {"4": "Rust; mites"})
    assert predictions.texts[5:] == [*texts, "mites; rust; grade 1"]


@pytest.fixture
def open_session(toy_tasks, tmp_path):
    files = sorted(toy_tasks.glob("new/*"))[:3]
    photos = [Photo(file.name, file, "", digest=compute_file_digest(file)[:32]) for file in files]

    def create_session(schema):
        classes = [] if schema == GRADE else CLASSES
        return ReviewSession(classes, None, [], LabelTable(tmp_path / "a.csv", schema), photos)

    return create_session


@pytest.mark.parametrize(
    ("schema", "decision", "cells", "text"),
    [
        (LABELS_GRADE, ("RUST;miner", "2"), {"labels": "miner; rust", "grade": "2"}, None),
        (LABELS_GRADE, ("Healthy", None), {"labels": "healthy", "grade": ""}, "healthy"),
        (LABELS, ("rust; mites", None), {"labels": "mites; rust"}, "mites; rust"),
        (GRADE, (None, "0"), {"grade": "0"}, "grade 0"),
        (CLASS_GRADE, ("rust", "1"), {"label": "rust", "grade": "1"}, "rust; grade 1"),
    ],
)
def test_table_is_read_back_without_settings(open_session, tmp_path, schema, decision, cells, text):
    session = open_session(schema)
    session.record_decision(session.get_state().cards[0].id, *decision)
    session.record_decision(session.get_state().cards[0].id, None)
    row, _ = read_rows(tmp_path / "a.csv")
    assert list(row) == ["path", *cells, "guess", "decided", "digest"]
    assert cells.items() <= row.items()
    state = open_session(schema).get_state()
    assert (state.labeled_count, state.remaining["new"]) == (1, 1)
    corrections = open_data(tmp_path / "a.csv").corrections
    assert corrections == {row["digest"]: text or "miner; rust; grade 2"}


@pytest.mark.parametrize(
    ("schema", "decision", "message"),
    [
        (LABELS_GRADE, ("rust; healthy", "1"), "both healthy and diseased"),
        (LABELS_GRADE, ("rust", "7"), "no grade '7'"),
        (LABELS_GRADE, (None, "1"), "needs a label"),
        (LABELS_GRADE, ("grade 1", None), "is a grade"),
        (LABELS, (" ; ", None), "needs a label or a grade"),
        (GRADE, ("rust", "1"), "only grades"),
    ],
)
def test_invalid_decision_is_not_saved(open_session, tmp_path, schema, decision, message):
    session = open_session(schema)
    with pytest.raises(KcottonError, match=message):
        session.record_decision(session.get_state().cards[0].id, *decision)
    assert not (tmp_path / "a.csv").exists()


def test_table_with_grades_is_not_overwritten_by_a_run_without(open_session):
    session = open_session(LABELS_GRADE)
    session.record_decision(session.get_state().cards[0].id, "rust", "1")
    with pytest.raises(KcottonError, match="would lose"):
        open_session(LABELS).get_state()


def test_mapping_applies_to_each_label():
    labels = {"Ferrugem", "mixed", "dust", "MINER"}
    mapping, stored = {"ferrugem": "rust", "dust": "healthy"}, {"mixed": "Rust;miner"}
    classes = resolve_schema_labels(labels, LABELS_GRADE, CLASSES, mapping, stored)
    texts = ["Ferrugem; MINER; grade 2", "dust; grade 0", "dust; mixed"]
    assert [map_annotation(text, LABELS_GRADE, classes) for text in texts] == [
        "miner; rust; grade 2",
        "healthy; grade 0",
        "miner; rust",
    ]
    with pytest.raises(KcottonError, match="Is 'rusts' the model's class 'rust'"):
        resolve_schema_labels({"rusts"}, LABELS, CLASSES, {}, {})


def test_other_schema_is_rejected():
    with pytest.raises(KcottonError, match=r"one class.*but the new data has several labels"):
        check_schema(LABELS, LabelSchema())


def merge_corrections(corrections):
    texts = ["rust; grade 2", "rust; grade 1", "miner; rust; grade 1", "healthy; grade 0"]
    old = Dataset(create_photos(texts), schema=LABELS_GRADE)
    audit = SimpleNamespace(
        images=[SimpleNamespace(path=photo.path, copies=photo.path) for photo in old.photos]
    )
    return merge_datasets(old, audit, Dataset([], corrections=corrections), {}, {})


def test_correction_keeps_the_grade_unless_health_changes():
    merged = merge_corrections({"0": "miner", "1": "healthy", "2": "miner; rust"})
    assert merged.changes == {"0": "miner; grade 2", "1": "healthy"}
    assert merged.dataset.schema == LABELS_GRADE


def test_run_and_teach_correct_the_grade_alike():
    corrections = {"0": "miner", "1": "healthy"}
    photos = create_photos(["rust; grade 2", "rust; grade 1"])
    dataset = apply_corrections(Dataset(photos, corrections=corrections, schema=LABELS_GRADE))
    labels = {photo.digest: photo.label for photo in dataset.photos}
    assert labels == merge_corrections(corrections).changes


def test_correction_that_removes_a_disease_needs_confirmation():
    with pytest.raises(KcottonError, match="leave the class 'miner' with no photos"):
        merge_corrections({"2": "rust; grade 1"})
