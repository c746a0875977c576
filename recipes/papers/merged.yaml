# kcotton run recipes/papers/merged.yaml --data COTTON4 --data COTTON6
# CottonLeafNet on both of its datasets, with their two shared classes merged.
extends: papers/cottonleafnet
stages: [audit, train, evaluate]
data:
  aliases:
    Healthy leaf: healthy
    Bacterial Blight: bacterial_blight
