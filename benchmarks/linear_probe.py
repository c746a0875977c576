"""The peer of `speed`: frozen PyTorch features and a logistic regression. It imports no kcotton.

python -m benchmarks.linear_probe PHOTO_DIRECTORY FOLDS.npz OUTPUT.npy BACKBONE...
"""

import sys
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def load_backbone(name: str) -> Callable[[tuple[Image.Image, ...]], torch.Tensor]:
    """Return a function from images to feature vectors, with the weights that kcotton uses."""
    statistics = {"mean": [0.5] * 3, "std": [0.5] * 3} if name == "vit_base" else {}
    transform = timm.data.create_transform(224, crop_pct=1, crop_mode="squash", **statistics)
    if name == "densenet121":
        model = timm.create_model("densenet121.tv_in1k", pretrained=True, num_classes=0)
    else:
        repository = {
            "vit_base": "google/vit-base-patch16-224",
            "dinov2_small": "facebook/dinov2-small",
        }[name]
        model = transformers.AutoModel.from_pretrained(repository)
    model.eval()

    def extract_features(images: tuple[Image.Image, ...]) -> torch.Tensor:
        output = model(torch.stack(list(map(transform, images))))
        if name == "vit_base":
            return output.last_hidden_state[:, 1:].mean(1)
        return output.pooler_output if name == "dinov2_small" else output

    return extract_features


@torch.inference_mode()
def main(photo_directory: str, folds_file: str, output_file: str, *backbone_names: str) -> None:
    """Save the cross-validated label of each photo in `folds_file`."""
    table = np.load(folds_file)
    backbones = list(map(load_backbone, backbone_names))
    images = (Image.open(Path(photo_directory, path)).convert("RGB") for path in table["paths"])
    features = torch.cat(
        [torch.hstack([backbone(batch) for backbone in backbones]) for batch in batched(images, 8)]
    )
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    folds = PredefinedSplit(table["folds"])
    np.save(output_file, cross_val_predict(probe, features.numpy(), table["labels"], cv=folds))


if __name__ == "__main__":
    main(*sys.argv[1:])
