format: 2
stages:
- audit
- train
- evaluate
- explain
- export
data:
  sources:
  - /home/user/project/photos
  aliases: {}
  layout: null
  subfolders: group
  path_column: null
  label_column: []
  group_column: null
  split_column: null
  encoding: null
  masks: null
  per_class: null
  imbalance: 1.0
split:
  by: group
  folds: 2
  seed: 42
  val: 0.18
  test: 0.1
model:
  backbones:
  - /home/user/project/tiny
  weights: {}
  size: 64
  enhance: false
  class_token: false
  blend: false
  attention: false
  fusion: concat
  hidden:
  - 8
  dropout: 0.3
  detectors: 1
  pool_first: false
  mask_share: 0.3
  mask_photos: 30
  keep: null
augment:
  views: 3
  flips: both
  rotation: 25.0
  zoom:
  - 1.0
  - 1.4
  brightness: 0.25
  colour: 0.2
  edits: null
train:
  epochs: 20
  batch: 8
  rate: 0.01
  decay: 0.01
  patience: null
  plateau: null
  smoothing: 0.1
  weigh: photo
  class_weights: false
finetune:
  epochs: 5
  batch: 32
  rate: 0.0001
  decay: 0.01
  patience: null
  plateau: null
  blocks: 0
  mixed_precision: true
distil:
  student: null
  size: 224
  hint: 4.0
  tune_teacher: false
severity:
  measure: false
  steps: 720
  views: 240
not_sure:
  unfamiliar: 0.08
  confidence: 0.6
  healthy: null
  healthy_confidence: null
  decline: []
evaluate:
  outside: {}
  interval: smoothed
  resamples: 50
explain:
  methods:
  - gradcam
  branch: null
  photos: 1
  steps: 2
  scorecam_channels: 24
  masks: null
export:
  formats:
  - saved_model
  - tflite
  precision: float32
  max_drop: 0.03
  heatmap: false
  wording: null
variants: {}
