# kcotton run recipes/xai.yaml --data PHOTOS
# The full scoring of every heatmap method, on more photos. Add masks with explain.masks.
extends: concat.yaml
stages: [audit, train, evaluate, explain]
split:
  test: 0.2
explain:
  photos: 48
  steps: 10
  scorecam_channels: 64
