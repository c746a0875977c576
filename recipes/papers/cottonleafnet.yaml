# kcotton run recipes/papers/cottonleafnet.yaml --data PHOTOS
# CottonLeafNet with the paper's members and protocol. Its split by image leaks copies.
stages: [audit, train, evaluate, explain]
paper: cottonleafnet
split: {by: image, folds: 0, val: 0.1, test: 0.1}
model:
  backbones: [squeezenet, shufflenetv2, efficientnet_b0]
  enhance: true
  attention: true
  fusion: average
  hidden: []
  dropout: 0.3
augment: {views: 3, edits: 2, flips: both, rotation: 25, zoom: [0.8, 1.2], brightness: 0.3, colour: 0}
train: {epochs: 50, batch: 32, rate: 1.0e-4, decay: 1.0e-4, plateau: 2, patience: 5, smoothing: 0, weigh: file}
finetune: {blocks: all, epochs: 50, batch: 32, rate: 1.0e-4, decay: 1.0e-4, plateau: 2, patience: 5}
distil: {tune_teacher: true}
evaluate: {interval: percentile}
explain: {methods: [gradcam], photos: 12}
