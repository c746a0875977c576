"""Splits and the border test, with several labels and grades."""

import numpy as np

from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.datasets.strata import encode_strata
from kcotton.model_selection.shortcuts import compute_border_score
from kcotton.model_selection.split import split_stratified_groups

SCHEMA = LabelSchema(kind="multi_label", grades=("0", "1", "2", "3"))


def sample_texts(count):
    rng = np.random.default_rng(0)
    has_label = rng.random((count, 6)) < [0.5, 0.4, 0.3, 0.2, 0.1, 0.03]
    grades = rng.choice(SCHEMA.grades, count, p=[0.5, 0.3, 0.17, 0.03])
    return np.array(
        [
            SCHEMA.format_annotation(Annotation(tuple(np.array([*"abcdef"])[row]), grade))
            for row, grade in zip(has_label, grades, strict=True)
        ]
    )


def test_split_balances_each_label_and_grade():
    texts, fractions = sample_texts(400), [0.72, 0.18, 0.1]
    assert (np.unique(texts, return_counts=True)[1] == 1).sum() > 20
    parts = split_stratified_groups(texts, np.arange(400), fractions, 0, schema=SCHEMA)
    membership = encode_strata(texts.tolist(), SCHEMA)
    for part, fraction in enumerate(fractions):
        counts = membership[parts == part].sum(axis=0)
        assert counts.min() > 0
        np.testing.assert_allclose(counts, fraction * membership.sum(axis=0), atol=3)


def test_border_score_names_the_predictable_label(tmp_path):
    texts = sample_texts(60)
    borders = np.array([["b" in SCHEMA.parse_annotation(text).labels] for text in texts], float)
    score = compute_border_score(borders, texts, np.arange(60), tmp_path, SCHEMA)
    assert (score.target, score.accuracy, score.exceeds_baseline) == ("b", 1, True)
