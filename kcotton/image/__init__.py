"""Decoding, colour conversion, augmentation and overlays of images."""
