# kcotton run recipes/alpha.yaml --data PHOTOS
# A learned blend of the two branches' logits.
extends: concat.yaml
model:
  fusion: alpha
  hidden: [256]
train:
  epochs: 15
  batch: 32
