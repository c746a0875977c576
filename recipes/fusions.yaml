# kcotton run recipes/fusions.yaml --data PHOTOS
# A study of the five fusions, on one grouped split.
extends: concat.yaml
stages: [audit, train, evaluate]
variants:
  concat: {}
  cross_attention: {model: {fusion: cross_attention, hidden: [256]}, train.batch: 32}
  # Smaller heads need more steps than concat's.
  alpha: {model: {fusion: alpha, hidden: [256]}, train: {epochs: 15, batch: 32}}
  average: {model: {fusion: average, hidden: [256]}, train: {epochs: 15, batch: 32}}
  masked_concat:
    model: {fusion: masked_concat, hidden: [256, 128]}
    train: {epochs: 15, batch: 32, rate: 3.0e-3, decay: 1.0}
