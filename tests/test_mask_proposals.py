from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image

from kcotton.active_learning import mask_proposals
from kcotton.active_learning.mask_proposals import MaskAssistant
from kcotton.active_learning.mask_selection import MaskSelector, SeverityEstimate
from kcotton.annotations.label_maps import BACKGROUND, LEAF, LESION
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.features.image_cache import ImageCache
from kcotton.utils.errors import KcottonError

WHITE, GREEN, BROWN, DARK_GREEN = (235, 235, 235), (60, 140, 50), (140, 80, 30), (20, 60, 20)


def draw_leaf(lesion_radius=14, lesion_color=BROWN, center=(80, 60)):
    label_map = np.zeros((120, 160), "uint8")
    cv2.ellipse(label_map, center, (56, 36), 0, 0, 360, LEAF, -1)
    cv2.circle(label_map, (95, 60), lesion_radius, LESION, -1)
    return np.array([WHITE, GREEN, lesion_color], "uint8")[label_map], label_map


def scan_arrays(directory, arrays, labels=None):
    photos = []
    for index, pixels in enumerate(arrays):
        Image.fromarray(pixels).save(file := directory / f"{index}.png")
        photos.append(Photo(file.name, file, labels[index] if labels else ""))
    images = ImageCache(directory / "cache")
    return images.scan_dataset(Dataset(photos)).photos, images


def compute_ious(proposal, expected):
    """Return the IoU of the leaf and of the lesions."""
    proposal = cv2.resize(proposal, expected.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    pairs = [
        (proposal > BACKGROUND, expected > BACKGROUND),
        (proposal == LESION, expected == LESION),
    ]
    return [(first & second).sum() / (first | second).sum() for first, second in pairs]


def create_selector(directory, labels, schema=None):
    """Return a selector of featureless photos, whose estimated severity is their index."""
    arrays = [np.full((16, 16, 3), index, "uint8") for index in range(len(labels))]
    photos, images = scan_arrays(directory, arrays, labels)
    return MaskSelector(
        photos, images, lambda photo: SeverityEstimate(int(photo.file.stem), 0), schema
    )


def select_photos(selector, count):
    masks, photos = {}, []
    while len(photos) < count and (photo := selector.select_next(masks)):
        masks[photo.digest] = np.zeros((1, 1), "uint8")
        photos.append(photo)
    return photos


def test_propose_finds_leaf_and_lesion_without_masks(tmp_path):
    pixels, expected = draw_leaf()
    photos, images = scan_arrays(tmp_path, [pixels])
    proposal = MaskAssistant(photos, images).propose(photos[0])
    assert proposal.shape[1] / proposal.shape[0] == pytest.approx(4 / 3, abs=0.01)
    assert min(compute_ious(proposal, expected)) > 0.85


def test_update_learns_lesion_color_and_forgets_deleted_masks(tmp_path):
    arrays, label_maps = zip(
        draw_leaf(18, DARK_GREEN), draw_leaf(14, DARK_GREEN, (84, 58)), strict=True
    )
    photos, images = scan_arrays(tmp_path, arrays)
    assistant = MaskAssistant(photos, images)
    initial_proposal = assistant.propose(photos[1])
    assert compute_ious(initial_proposal, label_maps[1])[1] < 0.1
    assistant.update({photos[0].digest: label_maps[0], "unknown": label_maps[0]})
    assert min(compute_ious(assistant.propose(photos[1]), label_maps[1])) > 0.8
    assistant.update({})
    np.testing.assert_array_equal(assistant.propose(photos[1]), initial_proposal)


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (50, 50)])
def test_assistant_accepts_blank_photo_and_empty_mask(tmp_path, shape):
    photos, images = scan_arrays(tmp_path, [np.zeros((*shape, 3), "uint8")])
    assistant = MaskAssistant(photos, images)
    assert assistant.select_next({}) == photos[0]
    assistant.update({photos[0].digest: np.zeros(shape, "uint8")})
    assert assistant.propose(photos[0]).max() == LEAF


@pytest.mark.parametrize("is_backbone_available", [True, False])
def test_cluttered_background_loads_backbone(tmp_path, monkeypatch, is_backbone_available):
    pixels, expected = draw_leaf()
    rng = np.random.default_rng(0)
    clutter = rng.integers(256, size=(12, 16, 3), dtype="uint8").repeat(10, 0).repeat(10, 1)
    pixels = np.where(expected[..., None] == BACKGROUND, clutter, pixels)
    shares = cv2.resize((expected > 0).astype("float32"), (16, 16), interpolation=cv2.INTER_AREA)
    calls = []

    def load_token_reader(images):
        calls.append(images)
        if not is_backbone_available:
            raise KcottonError("Cannot download the weights.")
        return lambda photo: np.dstack([shares, 1 - shares])

    monkeypatch.setattr(mask_proposals, "load_token_reader", load_token_reader)
    photos, images = scan_arrays(tmp_path, [pixels])
    assistant = MaskAssistant(photos, images)
    assert calls == [images]
    assert compute_ious(assistant.propose(photos[0]), expected)[0] > 0.7
    assistant.update({photos[0].digest: expected})
    assert compute_ious(assistant.propose(photos[0]), expected)[0] > 0.85


def test_selection_covers_each_disease_from_mild_to_severe(tmp_path):
    labels = 30 * ["rust"] + 10 * ["miner"] + 30 * ["healthy"]
    photos = select_photos(create_selector(tmp_path, labels), 13)
    assert Counter(photo.label for photo in photos) == {"rust": 6, "miner": 6, "healthy": 1}
    severities = [int(photo.file.stem) for photo in photos if photo.label == "rust"]
    assert min(severities) < 8
    assert max(severities) == 29


@pytest.mark.parametrize(
    ("kind", "common_label", "rare_label"),
    [
        ("grade_only", "grade 1", "grade 2"),
        ("single_label", "rust; grade 1", "rust; grade 2"),
        ("multi_label", "rust; grade 1", "miner; rust; grade 1"),
    ],
)
def test_selection_includes_rare_grade_or_disease(tmp_path, kind, common_label, rare_label):
    schema = LabelSchema(kind=kind, grades=("1", "2"))
    selector = create_selector(tmp_path, [rare_label] + 99 * [common_label], schema)
    assert rare_label in [photo.label for photo in select_photos(selector, 3)]


def test_selection_skips_copies_and_excluded_photos(tmp_path):
    rng = np.random.default_rng(0)
    first, second = (
        cv2.resize(rng.integers(256, size=(40, 40, 3), dtype="uint8"), (256, 256)) for _ in range(2)
    )
    photos, images = scan_arrays(tmp_path, [first, first[8:, ::-1], second])
    selector = MaskSelector(photos, images, lambda photo: SeverityEstimate(0, 0))
    assert len(select_photos(selector, 3)) == 2
    assert selector.select_next({}, [photos[0].digest]) == photos[2]
    assert selector.select_next({}, [photos[1].digest, photos[2].digest]) is None
