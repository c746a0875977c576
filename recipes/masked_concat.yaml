# kcotton run recipes/masked_concat.yaml --data PHOTOS
# Concatenates the 30% of each branch's features that vary most.
extends: concat.yaml
model:
  fusion: masked_concat
  hidden: [256, 128]
train:
  epochs: 15
  batch: 32
  # Features are selected by variance, not by class, so the head overfits without a strong decay.
  rate: 3.0e-3
  decay: 1.0
