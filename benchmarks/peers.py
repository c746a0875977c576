"""What kcotton is measured against, in PyTorch."""

import math
import time
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image


class Fused(torch.nn.Module):
    """Its weights are random, which costs the same time as trained ones."""

    def __init__(self) -> None:
        super().__init__()
        self.cnn = timm.create_model("densenet121", num_classes=0)
        self.vit = timm.create_model("vit_base_patch16_224", num_classes=0)
        layers = [torch.nn.Linear(1792, 512), torch.nn.ReLU(), torch.nn.Dropout(0.3)]
        layers += [torch.nn.Linear(512, 256), torch.nn.ReLU(), torch.nn.Dropout(0.3)]
        self.head = torch.nn.Sequential(*layers, torch.nn.Linear(256, 4))
        self.eval()

    def forward(self, photos: torch.Tensor) -> torch.Tensor:
        patches = self.vit.forward_features(photos)[:, 1:].mean(1)
        return self.head(torch.cat([self.cnn(photos), patches], 1))


@torch.inference_mode()
def extract_resnet50_features(files: list[Path]) -> np.ndarray:
    """Return the pooled features of timm's ResNet50, for photos resized without a crop."""
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    model = model.to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(224, crop_pct=1, crop_mode="squash")
    images = (transform(Image.open(file).convert("RGB")) for file in files)
    return torch.cat([model(torch.stack(batch)) for batch in batched(images, 8)]).numpy()


def fine_tune_resnet18(
    files: list[Path], labels: list[str], unseen: list[Path], seconds: float
) -> list[str]:
    """Fine-tune every layer of timm's ResNet18 for this long, and name each unseen photo."""
    classes = sorted(set(labels))
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(classes))
    model = model.to(memory_format=torch.channels_last)
    # Like kcotton, it squashes the whole photo into a square, and uses bfloat16 where that helps.
    edited = timm.data.create_transform(224, is_training=True, scale=(0.5, 1), vflip=0.5)
    plain = timm.data.create_transform(224, crop_pct=1)
    in_bfloat16 = torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
    photos = [_load_square_image(file) for file in files]
    targets = torch.tensor([classes.index(label) for label in labels])
    optimiser = torch.optim.AdamW(model.parameters())

    started = time.perf_counter()
    while (progress := (time.perf_counter() - started) / seconds) < 1:
        warm_up, cosine = progress / 0.1, (1 + math.cos(math.pi * progress)) / 2
        optimiser.param_groups[0]["lr"] = 2e-3 * min(warm_up, cosine)
        batch = torch.randperm(len(files))[:16]
        with in_bfloat16:
            logits = model(torch.stack([edited(photos[index]) for index in batch]))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), targets[batch]).backward()
        optimiser.step()

    model.eval()
    answers = []
    with torch.no_grad(), in_bfloat16:
        for part in batched(unseen, 16):
            logits = model(torch.stack([plain(_load_square_image(file)) for file in part]))
            answers += [classes[index] for index in logits.argmax(1)]
    return answers


def _load_square_image(file: Path) -> Image.Image:
    return Image.open(file).convert("RGB").resize((256, 256))
