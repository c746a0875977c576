# kcotton run recipes/cross_attention.yaml --data PHOTOS
# DenseNet121's positions attend to ViT's patch tokens.
extends: concat.yaml
model:
  fusion: cross_attention
  hidden: [256]
train:
  batch: 32
