"""Adapts a trained run to the user's own field: which photos to label, and adding them."""
