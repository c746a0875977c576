from pathlib import Path

import pytest
from PIL import Image

from kcotton.datasets.dataset import Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.sources import open_dataset
from kcotton.inference.prediction import Prediction
from kcotton.recipe.schema import Data
from kcotton.surveying.phone_logs import apply_phone_logs
from kcotton.surveying.records import Leaf
from kcotton.tasks.scores import AMBIGUOUS, REASONS


@pytest.mark.parametrize("reason", [*REASONS.values(), None])
def test_logged_abstention_reason_is_restored(reason):
    columns = {"answer": "not_sure", "model": "m"} | ({"reason": reason} if reason else {})
    photo = Photo("log/photos/a.jpg", Path("a.jpg"), "", other_columns=columns)
    rescored = Prediction(photo.path, "healthy", {"healthy": 1.0})
    (leaf,), _ = apply_phone_logs([Leaf(photo, rescored)], ["m"], rescore=False)
    assert (leaf.prediction.label, leaf.prediction.reason) == (None, reason or REASONS[AMBIGUOUS])


@pytest.mark.parametrize(
    ("kind", "label", "expected"),
    [("multi_label", "miner; rust", "miner; rust; grade 2"), ("grade_only", "", "grade 2")],
)
def test_teaching_reads_only_the_officers_labels_and_grade(kind, label, expected, tmp_path):
    (tmp_path / "log").mkdir()
    for name, color in (("a", "red"), ("b", "green")):
        Image.new("RGB", (64, 64), color).save(tmp_path / f"log/{name}.jpg")
    (tmp_path / "log/log.csv").write_text(
        "path,label,grade,group,answer,answer_grade,expected_grade,severity\n"
        f"a.jpg,{label},2,first,rust,1,1.2,0\nb.jpg,,,second,rust,1,1.2,0\n"
    )
    dataset = open_dataset(
        Data(sources=[str(tmp_path / "log")]),
        tmp_path / "cache",
        schema=LabelSchema(kind=kind, grades=("0", "1", "2")),
        run_settings=Data(grade_column="severity"),
    )
    assert [photo.label for photo in dataset.photos] == [expected]
