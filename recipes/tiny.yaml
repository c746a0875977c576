# kcotton run recipes/tiny.yaml --data PHOTOS
# A model under 5 MB and its offline page: the model of best.yaml distilled into MobileNetV4.
# It answers "not sure" more often than field.yaml does.
extends: best.yaml
stages: [audit, train, evaluate, export]
# Each student has its own scale of scores, so the saved one's validation photos set the thresholds.
split: {folds: 0}
# A student's detectors are weaker than its teacher's, so they may decline more healthy photos.
not_sure: {too_far: 0.25, damaged: 0.15, doubtful: 0.2}
distil: {student: mobilenetv4}
finetune: {blocks: 9, epochs: 12, batch: 16, rate: 7.0e-4}
export: {formats: [saved_model, tflite, web], precision: float16, heatmap: true}
