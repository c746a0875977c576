"""Per-pixel features of a photo, and the leaf and lesions that they suggest without any mask."""

import cv2
import numpy as np
from scipy import ndimage, special

_GRABCUT_AREA = 80**2
# In 8-bit Lab units. Paper and cloth are below this, even with shadows.
_MAX_PLAIN_BORDER_SPREAD = 14


def resize_to_area(array: np.ndarray, area: int, aspect: float | None = None) -> np.ndarray:
    """Resize an image to about `area` pixels, with `aspect` (width over height) or its own."""
    aspect = aspect or array.shape[1] / array.shape[0]
    width, height = (max(8, round((area * ratio) ** 0.5)) for ratio in (aspect, 1 / aspect))
    return cv2.resize(array, (width, height), interpolation=cv2.INTER_AREA)


def resize_like(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Resize `values` bilinearly to the rows and columns of `reference`."""
    return cv2.resize(values.astype("float32"), reference.shape[1::-1])


def blur(values: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(values.astype("float32"), (0, 0), sigma)


def keep_main_component(region: np.ndarray) -> np.ndarray:
    """Return the largest and most central component of the boolean `region`, without holes."""
    components, count = ndimage.label(region)
    if not count:
        return region
    weights = np.exp(-2 * compute_radius(region.shape) ** 2)
    sizes = np.bincount(components.ravel(), weights.ravel())
    return np.asarray(ndimage.binary_fill_holes(components == 1 + sizes[1:].argmax()))


def has_plain_background(pixels: np.ndarray) -> bool:
    """Whether most of the image's border has about one color."""
    lab = cv2.cvtColor(resize_to_area(pixels, 32**2), cv2.COLOR_RGB2Lab)
    colors = lab[get_border(lab.shape)].astype("float32")
    distances = np.linalg.norm((colors - np.median(colors, axis=0)) * (0.5, 2, 2), axis=1)
    return bool(np.median(distances) < _MAX_PLAIN_BORDER_SPREAD)


def estimate_leaf(pixels: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the central leaf, by GrabCut between the center and the border."""
    lab = cv2.cvtColor(resize_to_area(pixels, _GRABCUT_AREA), cv2.COLOR_RGB2Lab)
    radius = compute_radius(lab.shape)
    barrier = _compute_barrier_distance(lab, get_border(lab.shape))
    center_barrier = np.quantile(barrier[radius < 0.4], 0.6)
    is_enclosed = (barrier > 0.55 * center_barrier) & (radius < 1.1)
    labels = np.where(is_enclosed, cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype("uint8")
    labels[is_enclosed & (radius < 0.2)] = cv2.GC_FGD
    # In clutter, the foreground would otherwise spread over the whole image.
    labels[get_border(lab.shape)] = cv2.GC_PR_BGD if has_plain_background(pixels) else cv2.GC_BGD
    leaf = radius < 0.7
    if is_enclosed.any():
        cv2.setRNGSeed(0)  # GrabCut's k-means uses this thread's generator.
        models = np.zeros((1, 65)), np.zeros((1, 65))
        cv2.grabCut(lab, labels, (0, 0, 0, 0), *models, 2, cv2.GC_INIT_WITH_MASK)
        foreground = np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD))
        foreground = keep_main_component(ndimage.binary_opening(foreground, iterations=1))
        leaf = foreground if foreground.mean() > 0.02 else leaf
    return resize_like(leaf, pixels) > 0.5


def snap_to_edges(pixels: np.ndarray, coarse_leaf: np.ndarray, margin: float) -> np.ndarray:
    """Enlarge `coarse_leaf`, and move its contour by up to `margin` of its pixels onto edges."""
    leaf = (resize_like(keep_main_component(coarse_leaf), pixels) > 0.5).astype("uint8")
    radius = round(margin * len(pixels) / len(coarse_leaf))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    markers = (1 - cv2.dilate(leaf, kernel)) + 2 * cv2.erode(leaf, kernel)
    # `cv2.watershed` overwrites the outermost pixels, so the arrays are padded.
    basins = cv2.watershed(
        cv2.copyMakeBorder(cv2.GaussianBlur(pixels, (0, 0), 1), 1, 1, 1, 1, cv2.BORDER_REPLICATE),
        np.pad(markers.astype("int32"), 1),
    )[1:-1, 1:-1]
    return keep_main_component(blur(basins == 2, 1.5) > 0.4)


def compute_leaf_features(pixels: np.ndarray, initial_leaf: np.ndarray) -> np.ndarray:
    """Return `[rows, columns, features]` at the size of `initial_leaf`, from `estimate_leaf`."""
    detailed_lab = _convert_to_lab(pixels)
    size = initial_leaf.shape[::-1]
    lab = cv2.resize(detailed_lab, size, interpolation=cv2.INTER_AREA)
    detail = np.abs(detailed_lab[..., 0] - blur(detailed_lab[..., 0], 1))
    sharpness = np.log(cv2.resize(detail, size, interpolation=cv2.INTER_AREA) + 0.01)
    radius = compute_radius(lab.shape)
    is_center = radius < 0.25
    relative_lab = lab - np.median(lab[is_center], axis=0)
    relative_sharpness = sharpness - sharpness[is_center].mean()
    rows, columns = np.indices(initial_leaf.shape)
    barriers = [
        _compute_barrier_distance(20 * lab, seeds) / 20
        for seeds in (get_border(lab.shape), radius < 0.15)
    ]
    return np.dstack(
        [
            lab,
            relative_lab,
            np.linalg.norm(relative_lab, axis=2),
            blur(np.abs(relative_lab), 3),
            *(blur(relative_sharpness, sigma) for sigma in (1, 4)),
            *barriers,
            barriers[0] / (barriers[0][is_center].mean() + 0.05),
            radius,
            np.abs(2 * rows / size[1] - 1),
            np.abs(2 * columns / size[0] - 1),
            *(blur(initial_leaf, sigma) for sigma in (1, 5)),
        ]
    ).astype("float32")


def compute_lesion_features(pixels: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """Return `[rows, columns, features]`. Feature 0 is the probability of a lesion by hue alone."""
    lab = _convert_to_lab(pixels)
    scale = leaf.size**0.5 / 256
    smooth_lab = blur(lab, scale)
    # The greener half of the leaf is the reference for healthy tissue.
    colors = smooth_lab[leaf] if leaf.any() else smooth_lab.reshape(-1, 3)
    colors = colors[:: 1 + len(colors) // 2000]
    hues = _compute_hue(colors)
    is_greener = hues >= np.median(hues)
    relative_lab = lab - np.median(colors[is_greener], axis=0)
    hue, reference_hue = _compute_hue(smooth_lab), np.median(hues[is_greener])
    depth = cv2.distanceTransform(np.pad(leaf, 1).astype("uint8"), cv2.DIST_L2, 3)[1:-1, 1:-1]
    chroma = np.hypot(smooth_lab[..., 1], smooth_lab[..., 2])
    threshold = np.clip(reference_hue - 17, 90, 112)
    prior = special.expit((threshold - hue) / 3) * special.expit((chroma - 0.25) * 20)
    prior *= np.minimum(1, depth / (4 * scale))
    context = [blur(relative_lab * leaf[..., None], sigma * scale) for sigma in (1.5, 5)]
    return np.dstack(
        [
            prior,
            blur(prior, 4 * scale),
            lab,
            relative_lab,
            *context,
            np.clip(hue - reference_hue, -60, 30) / 20,
            chroma,
            3 * blur(np.abs(lab[..., 0] - smooth_lab[..., 0]), 2 * scale),
            np.exp(-depth / (3 * scale)),
        ]
    ).astype("float32")


def _convert_to_lab(pixels: np.ndarray) -> np.ndarray:
    """Return Lab colors, centered and scaled to a magnitude of about 1."""
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab).astype("float32")
    return np.asarray((lab - 128) / np.array([50, 20, 20], "float32"))


def _compute_hue(lab: np.ndarray) -> np.ndarray:
    """Return the hue in degrees, from -60 to 300: brown is near 70, and green near 130."""
    return np.asarray((np.degrees(np.arctan2(lab[..., 2], lab[..., 1])) + 60) % 360 - 60)


def compute_radius(shape: tuple[int, ...]) -> np.ndarray:
    """Return each pixel's distance from the center, which is 1 at the middle of each side."""
    return np.asarray(np.hypot(np.linspace(-1, 1, shape[0])[:, None], np.linspace(-1, 1, shape[1])))


def get_border(shape: tuple[int, ...]) -> np.ndarray:
    """Return a boolean mask of the outermost pixels."""
    return np.pad(np.zeros((shape[0] - 2, shape[1] - 2), bool), 1, constant_values=True)


def _compute_barrier_distance(colors: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the smallest color range along a path from each pixel to any of `seeds`.

    This is the raster-scan approximation of Zhang et al., doi:10.1109/ICCV.2015.165.
    """
    colors = colors.astype("float32")
    low, high = colors.copy(), colors.copy()
    distance = np.where(seeds, 0, np.inf).astype("float32")
    for rotation_count in 2 * (0, 2, 1, 3):
        values, lows, highs, distances = (
            np.rot90(array, rotation_count) for array in (colors, low, high, distance)
        )
        for row in range(1, len(values)):
            new_low = np.minimum(lows[row - 1], values[row])
            new_high = np.maximum(highs[row - 1], values[row])
            new_distance = np.maximum((new_high - new_low).sum(1), distances[row - 1])
            is_shorter = new_distance < distances[row]
            np.copyto(distances[row], new_distance, where=is_shorter)
            np.copyto(lows[row], new_low, where=is_shorter[:, None])
            np.copyto(highs[row], new_high, where=is_shorter[:, None])
    return np.where(np.isfinite(distance), distance, 0)
