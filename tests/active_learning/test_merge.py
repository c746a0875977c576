"""Class mapping and merging, on sample tables with no files."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from kcotton import KcottonError
from kcotton.active_learning.class_mapping import resolve_labels
from kcotton.active_learning.merge import merge_datasets
from kcotton.datasets.dataset import Dataset, Photo

CLASSES = ["fussarium_wilt", "healthy", "míldio"]


def create_photos(**digests_by_label):
    """One photo for each character of each value, which is its digest."""
    return [
        Photo(f"{label}/{digest}", Path(digest), label, digest=digest, source="station")
        for label, digests in digests_by_label.items()
        for digest in digests
    ]


def merge_photos(new, mapping=None):
    """Merge into a run in which `a` and `b` are copies, and `x` and `y` are declined."""
    old = Dataset(create_photos(rust="abc", healthy="de", mites="f"))
    old.declined = create_photos(soil="xy")
    copy_ids = [0, 0, 1, 2, 3, 4]
    images = [
        SimpleNamespace(path=photo.path, copies=copy_id)
        for photo, copy_id in zip(old.photos, copy_ids, strict=True)
    ]
    return merge_datasets(old, SimpleNamespace(images=images), new, {}, mapping or {})


def get_digests(photos):
    return "".join(sorted(photo.digest for photo in photos))


def test_all_ambiguous_labels_are_listed_at_once():
    labels = {"Fresh", "Fusarium Wilt", "mildio", "ácaros", "acaros", "rust"}
    with pytest.raises(KcottonError) as error:
        resolve_labels(labels, CLASSES, {}, {})
    assert len(str(error.value).splitlines()) == 4
    for label, target in (
        ("Fresh", "healthy"),
        ("Fusarium Wilt", "fussarium_wilt"),
        ("mildio", "míldio"),
        ("ácaros", "acaros"),
    ):
        assert f'mapping={{"{label}": "{target}"}}' in str(error.value)


def test_misspelt_mapping_target_needs_confirmation():
    with pytest.raises(KcottonError, match=r'mapping={"ok": "healthy"}'):
        resolve_labels({"ok"}, CLASSES, {"ok": "helthy"}, {})
    confirmed = {"ok": "helthy", "helthy": "helthy"}
    assert resolve_labels({"ok"}, CLASSES, confirmed, {}) == {"ok": "helthy"}


def test_explicit_mapping_overrides_stored_mapping():
    stored = {"Fresh": "healthy", "wilted": "fussarium_wilt", "spots": "removed class"}
    labels = {"FRESH", "wilted", "spots", "Míldio"}
    assert resolve_labels(labels, CLASSES, {"wilted": "drought"}, stored) == {
        "FRESH": "healthy",
        "wilted": "drought",
        "spots": "spots",
        "Míldio": "míldio",
    }


def test_stored_mapping_never_silently_relabels_a_class():
    with pytest.raises(KcottonError, match="the run maps it to 'healthy'"):
        resolve_labels({"míldio"}, CLASSES, {}, {"míldio": "healthy"})


@pytest.mark.parametrize(
    "new", [Dataset(create_photos(soil="x")), Dataset([], corrections={"x": "soil"})]
)
def test_label_overrides_earlier_decline(new):
    result = merge_photos(new)
    assert get_digests(result.dataset.declined) == "y"
    assert [(photo.digest, photo.label) for photo in result.added] == [("x", "soil")]
    assert "Gave a class to 1 previously declined file" in result.notes[0]


def test_decline_overrides_earlier_label_for_all_copies():
    result = merge_photos(Dataset([], declined=create_photos(other="af")))
    assert get_digests(result.dataset.photos) == "cde"
    assert get_digests(result.dataset.declined) == "afxy"
    assert result.notes[0].startswith("Now declining 3 training files of mites, rust")
    assert result.notes[1] == "Removed classes, which have no photos left: mites."


def test_label_and_decline_of_one_photo_is_refused():
    with pytest.raises(KcottonError, match="also in `decline=`: other/g"):
        merge_photos(Dataset(create_photos(rust="g"), declined=create_photos(other="g")))


def test_corrections_empty_a_class_only_if_confirmed():
    new = Dataset([], corrections={"f": "rust"})
    with pytest.raises(KcottonError, match=r'mites. with no photos.*mapping={"mites": "rust"}'):
        merge_photos(new)
    result = merge_photos(new, {"mites": "rust"})
    assert result.dataset.classes == ["healthy", "rust"]
    assert result.notes == ["Removed classes, which have no photos left: mites."]


def test_merge_must_change_something_and_leave_two_classes():
    with pytest.raises(KcottonError, match="already has all these photos"):
        merge_photos(Dataset(create_photos(rust="a"), declined=create_photos(soil="x")))
    with pytest.raises(KcottonError, match="moved or replaced"):
        merge_photos(Dataset([], corrections={"z": "rust"}))
    with pytest.raises(KcottonError, match="at least two classes"):
        merge_photos(Dataset([], declined=create_photos(other="def")))
