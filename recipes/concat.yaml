# kcotton run recipes/concat.yaml --data PHOTOS
# The fusion paper's model: frozen DenseNet121 + ViT-B/16, concatenated, scored on unseen photos.
stages: [audit, train, evaluate, explain, export]
split:
  by: group
  folds: 5
model:
  backbones: [densenet121, vit_base]
  fusion: concat
train:
  epochs: 8
  batch: 64
