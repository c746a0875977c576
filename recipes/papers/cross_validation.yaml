# kcotton run recipes/papers/cross_validation.yaml --data PHOTOS
# CottonLeafNet's 5-fold cross-validation, by image.
extends: papers/cottonleafnet
stages: [audit, train, evaluate]
split: {folds: 5}
