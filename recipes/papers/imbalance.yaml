# kcotton run recipes/papers/imbalance.yaml --data PHOTOS
# CottonLeafNet when each class keeps a random 76-100% of its files, with and without class weights.
extends: papers/cottonleafnet
stages: [audit, train, evaluate]
data: {imbalance: 0.76}
variants:
  unweighted: {}
  weighted: {train.class_weights: true}
