# kcotton run recipes/papers/cross_dataset.yaml --data COTTON4 --set evaluate.outside.other.source=COTTON6
# CottonLeafNet on another dataset's shared classes, with copies of training photos removed.
extends: papers/cottonleafnet
stages: [audit, train, evaluate]
evaluate:
  outside:
    other:
      source: COTTON6
      # Names match whatever their case and spacing; this maps the rest.
      map: {Healthy leaf: healthy}
      drop_copies: true
