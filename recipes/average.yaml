# kcotton run recipes/average.yaml --data PHOTOS
# The mean of the two branches' probabilities.
extends: concat.yaml
model:
  fusion: average
  hidden: [256]
train:
  epochs: 15
  batch: 32
