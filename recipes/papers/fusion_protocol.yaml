# kcotton run recipes/papers/fusion_protocol.yaml --data PHOTOS
# The fusion paper's concat model and protocol. Its split by image leaks copies.
stages: [audit, train, evaluate, explain]
paper: fusion
split: {by: image, folds: 0, val: 0.18, test: 0.1, seed: 42}
model:
  backbones: [densenet121, vit_base]
  hidden: [512, 256]
augment: {views: 2, flips: horizontal, rotation: 15, zoom: [1, 1], brightness: 0.2, colour: 0.2}
train: {epochs: 15, batch: 8, rate: 1.0e-4, decay: 1.0e-5, plateau: 2, patience: 3, smoothing: 0, weigh: file}
evaluate: {interval: percentile, resamples: 500}
explain:
  methods: [gradcam, gradcam++, scorecam, layercam, eigencam, ablationcam]
  branch: densenet121
  photos: 12
  masks: synthetic
