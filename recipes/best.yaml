# kcotton run recipes/best.yaml --data PHOTOS
# The most accurate on unseen photos, and cheaper than concat: DINOv2-small judged patch by patch.
model:
  backbones: [dinov2_small]
  blend: true
  fusion: peaks
  detectors: 4
augment: {views: auto}
train: {epochs: 8, rate: 4.0e-2, decay: 1, smoothing: 0.3}
explain: {methods: [detail, gradcam]}
