# kcotton run recipes/backbones.yaml --data PHOTOS
# A study of eight frozen backbones with linear heads, on one grouped split.
stages: [audit, train, evaluate]
model:
  hidden: []
variants:
  resnet50: {model.backbones: [resnet50]}
  efficientnet_b0: {model.backbones: [efficientnet_b0]}
  densenet121: {model.backbones: [densenet121]}
  mobilenetv2: {model.backbones: [mobilenetv2]}
  vit_base: {model.backbones: [vit_base]}
  deit_small: {model.backbones: [deit_small]}
  resnet18: {model.backbones: [resnet18]}
  dinov2_small: {model.backbones: [dinov2_small]}
