# kcotton run recipes/quick.yaml --data PHOTOS
# A first look in a minute or two: frozen MobileNetV2, every stage.
model:
  backbones: [mobilenetv2]
  hidden: []
