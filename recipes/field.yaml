# kcotton run recipes/field.yaml --data PHOTOS
# The model of best.yaml in int8, with its offline page for phones. For under 5 MB, see tiny.yaml.
extends: best.yaml
stages: [audit, train, evaluate, export]
export: {formats: [tflite, web], precision: int8, heatmap: true}
