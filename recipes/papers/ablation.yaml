# kcotton run recipes/papers/ablation.yaml --data PHOTOS
# The fine-tuned CottonLeafNet with attention on and off.
extends: papers/cottonleafnet
stages: [audit, train, evaluate]
variants:
  cottonleafnet: {}
  cottonleafnet_plain: {model.attention: false}
