import numpy as np
import pytest

from kcotton import KcottonError
from kcotton.exporting.export import verify_file_in_batches
from kcotton.exporting.records import CheckSet
from kcotton.exporting.verify import verify_agreement
from kcotton.recipe.schema import Export
from kcotton.tasks.scores import Scores

CORRECT, WRONG, DECLINED = [0.9, 0.1, 0], [0.1, 0.9, 0], [0.09, 0.01, 0.9]


def verify_scores(precision, file_scores, keras_scores, labels, held_out=None):
    held_out = np.ones(len(labels), bool) if held_out is None else np.array(held_out)
    photos = CheckSet(np.array(labels), np.arange(len(labels)), held_out)
    return verify_agreement(
        "m", precision, Scores(np.array(file_scores)), Scores(np.array(keras_scores)), photos, 0.03
    )


def test_file_past_max_drop_or_float_tolerance_is_refused():
    correct = np.eye(3)[[0, 1]]
    with pytest.raises(KcottonError, match="max_drop"):
        verify_scores("int8", correct[[0, 0]], correct, [0, 1])
    with pytest.raises(KcottonError, match="differs"):
        verify_scores("float32", correct + 0.01, correct, [0, 1])


def test_tie_on_which_both_abstain_is_not_a_loss():
    tie, flipped, wrong = [[0.16, 0.14, 0.7]], [[0.14, 0.16, 0.7]], [[0.3, 0.7, 0]]
    assert verify_scores("int8", flipped, tie, [0]).accuracy == 0
    with pytest.raises(KcottonError, match="max_drop"):
        verify_scores("int8", wrong, tie, [0])


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_file_that_abstains_where_keras_answers_is_refused(precision):
    for count in (20, 5):
        file_scores = [DECLINED] * count + [CORRECT] * (20 - count)
        with pytest.raises(KcottonError, match=f"answer for {count} of 20 photos"):
            verify_scores(precision, file_scores, [CORRECT] * 20, [0] * 20)
    one_changed = [DECLINED] + [CORRECT] * 19
    assert verify_scores(precision, one_changed, [CORRECT] * 20, [0] * 20).same_answer == 0.95


def test_accuracy_excludes_training_photos():
    scores = np.eye(3)[[0, 0]]
    agreement = verify_scores("float32", scores, scores, [0, 1], held_out=[False, True])
    assert (agreement.accuracy, agreement.photos, agreement.compared_photos) == (0, 1, 2)


class FakeInt8File:
    """Gives fixed scores for row indices, where Keras is always correct. Counts the scored rows."""

    def __init__(self, values, distinct_count=None):
        self.values, self.scored_count = np.array(values), 0
        self.rows = np.arange(len(values))
        self.copies = self.rows % (distinct_count or len(values))

    def score(self, rows):
        self.scored_count += len(rows)
        return Scores(self.values[rows])

    def load_batch(self, start):
        rows = self.rows[start : start + 24]
        return rows, Scores(np.array([CORRECT] * len(rows)))

    def verify(self):
        photos = CheckSet(self.rows * 0, self.copies, self.rows >= 0)
        return verify_file_in_batches("m", self, photos, self.load_batch, Export(precision="int8"))


def test_equivalent_file_passes_early():
    file = FakeInt8File([CORRECT] * 400)
    assert file.verify().compared_photos == file.scored_count == 144


def test_broken_file_is_refused_after_one_batch():
    file = FakeInt8File([DECLINED] * 400)
    with pytest.raises(KcottonError, match="24 of 24"):
        file.verify()


def test_copies_are_scored_only_near_a_limit():
    clear = FakeInt8File([WRONG] + [CORRECT] * 349, distinct_count=70)
    assert clear.verify().compared_photos == clear.scored_count == 70
    # Three of the first 70 rows exceed max_drop, but the other copies of those photos are correct.
    near_limit = FakeInt8File([WRONG] * 3 + [CORRECT] * 347, distinct_count=70)
    assert near_limit.verify().accuracy == pytest.approx(1 - 3 / 350)
    assert near_limit.scored_count == 350
    with pytest.raises(KcottonError, match="max_drop"):
        FakeInt8File(([WRONG] * 3 + [CORRECT] * 67) * 5, distinct_count=70).verify()


@pytest.mark.parametrize(("error", "count"), [(WRONG, 16), (DECLINED, 66)], ids=["drop", "changes"])
def test_file_slightly_past_a_limit_is_refused_in_random_orders(error, count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        with pytest.raises(KcottonError, match="not kept"):
            FakeInt8File(rng.permutation([error] * count + [CORRECT] * (400 - count))).verify()
