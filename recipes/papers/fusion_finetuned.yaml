# kcotton run recipes/papers/fusion_finetuned.yaml --data PHOTOS
# The fusion paper with every backbone fine-tuned, as its section 4.1 says. It needs a GPU.
extends: papers/fusion
finetune: {blocks: all, epochs: 15, batch: 8, rate: 1.0e-4, decay: 1.0e-5, plateau: 2, patience: 3}
variants:
  resnet50: {finetune.epochs: 12}
  efficientnet_b0: {finetune.epochs: 12}
  densenet121: {finetune.epochs: 12}
  mobilenetv2: {finetune.epochs: 12}
  vit_base: {finetune.epochs: 12}
  deit_small: {finetune.epochs: 12}
