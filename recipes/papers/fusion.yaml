# kcotton run recipes/papers/fusion.yaml --data PHOTOS
# The whole fusion paper: six frozen backbones, five fusions of the best pair, and the CAM ranking.
extends: papers/fusion_protocol
stages: [audit, train, evaluate]
model: {backbones: [best_cnn, best_transformer], hidden: []}
explain: {branch: best_cnn}
variants:
  resnet50: {model.backbones: [resnet50], train.epochs: 12}
  efficientnet_b0: {model.backbones: [efficientnet_b0], train.epochs: 12}
  densenet121: {model.backbones: [densenet121], train.epochs: 12}
  mobilenetv2: {model.backbones: [mobilenetv2], train.epochs: 12}
  vit_base: {model.backbones: [vit_base], train.epochs: 12}
  deit_small: {model.backbones: [deit_small], train.epochs: 12}
  concat: {model.hidden: [512, 256], stages: [explain]}
  cross_attention: {model: {fusion: cross_attention, pool_first: true, hidden: [256]}}
  alpha: {model.fusion: alpha}
  average: {model.fusion: average}
  masked_concat: {model: {fusion: masked_concat, hidden: [256, 128]}}
