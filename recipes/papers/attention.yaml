# kcotton run recipes/papers/attention.yaml --data PHOTOS
# CottonLeafNet's six frozen baselines with attention on and off, and a vote of the best three.
extends: papers/cottonleafnet
stages: [audit, train, evaluate]
finetune: {blocks: 0}
variants:
  shufflenetv2: {model.backbones: [shufflenetv2]}
  shufflenetv2_plain: {model: {backbones: [shufflenetv2], attention: false}}
  squeezenet: {model.backbones: [squeezenet]}
  squeezenet_plain: {model: {backbones: [squeezenet], attention: false}}
  vgg19: {model.backbones: [vgg19]}
  vgg19_plain: {model: {backbones: [vgg19], attention: false}}
  resnet101: {model.backbones: [resnet101]}
  resnet101_plain: {model: {backbones: [resnet101], attention: false}}
  mobilenetv2: {model.backbones: [mobilenetv2]}
  mobilenetv2_plain: {model: {backbones: [mobilenetv2], attention: false}}
  efficientnet_b0: {model.backbones: [efficientnet_b0]}
  efficientnet_b0_plain: {model: {backbones: [efficientnet_b0], attention: false}}
  best_three:
    model: {backbones: [shufflenetv2, squeezenet, vgg19, resnet101, mobilenetv2, efficientnet_b0], keep: 3}
