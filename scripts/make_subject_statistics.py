"""python scripts/make_subject_statistics.py DATA BACKBONE...

Writes the statistics that the "another subject" detector learns against. The sources are credited
in kcotton/training/subject_statistics/README.md, and only openly licensed ones may be added.
"""

from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from kcotton.datasets.discovery import find_photos
from kcotton.training.subject_reference import STATISTICS_DIRECTORY, CropStatistics
from kcotton.utils.backend import import_keras
from kcotton.utils.environment import read_environment

IMAGE_SIZE = 224
MAX_PHOTOS_PER_CROP = 40
# benchmarks/outside.py scores the detector on apple and bean leaves, so neither crop is shipped.
EXCLUDED_CROPS = {"apple"}
# The healthy class of each PlantDoc crop that also has diseased classes.
HEALTHY_CLASSES = {"bell": "bell_pepper_leaf", "grape": "grape_leaf", "tomato": "tomato_leaf"}
MIN_PHOTOS_PER_CLASS = 10


def list_photos_by_crop(data_directory: Path) -> dict[str, list[Path]]:
    """Return up to `MAX_PHOTOS_PER_CROP` evenly spaced files of each crop."""
    files_by_crop = defaultdict(list, coffee=sorted(find_photos([data_directory / "rocole"])))
    for file in sorted(find_photos([data_directory / "plantdoc"])):
        files_by_crop[file.parent.name.partition("_")[0]].append(file)
    return {
        crop: [
            files[index]
            for index in np.unique(np.linspace(0, len(files) - 1, MAX_PHOTOS_PER_CROP, dtype=int))
        ]
        for crop, files in files_by_crop.items()
        if crop not in EXCLUDED_CROPS
    }


def compute_statistics(backbone: str, data_directory: Path) -> CropStatistics:
    import_keras()
    from kcotton.backbones.branch import TOKEN
    from kcotton.features.branch_cache import BranchSpec, open_branch
    from kcotton.features.extract import BranchFeatures, View
    from kcotton.features.image_cache import ImageCache, parse_photo_rows
    from kcotton.inference.gallery import compute_embeddings

    images = ImageCache(read_environment().cache)
    branch = open_branch(BranchSpec(backbone, IMAGE_SIZE), images.cache)
    extractor = BranchFeatures(branch, [TOKEN], images)

    def compute_tokens(files: list[Path]) -> np.ndarray:
        views = [View(photo) for photo in images.scan_inputs(parse_photo_rows(files))]
        extractor.cache_features(views)
        return compute_embeddings([extractor.get(TOKEN, views)])

    disease_shifts = []
    for crop, healthy_class in HEALTHY_CLASSES.items():
        means = {
            directory.name: compute_tokens(files).mean(axis=0)
            for directory in sorted((data_directory / "plantdoc").glob(f"{crop}_*"))
            if len(files := find_photos([directory])) >= MIN_PHOTOS_PER_CLASS
        }
        healthy_mean = means.pop(healthy_class)
        disease_shifts += [mean - healthy_mean for mean in means.values()]
    tokens_by_crop = {
        crop: compute_tokens(files) for crop, files in list_photos_by_crop(data_directory).items()
    }
    return CropStatistics.from_tokens(tokens_by_crop, np.array(disease_shifts))


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("backbones", nargs=-1, required=True)
def main(data: Path, backbones: tuple[str, ...]) -> None:
    """DATA holds `plantdoc` and `rocole`, which docs/results.md lists."""
    for backbone in backbones:
        file = STATISTICS_DIRECTORY / f"{backbone}.npz"
        compute_statistics(backbone, data).save(file)
        print(f"{file}: {file.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
