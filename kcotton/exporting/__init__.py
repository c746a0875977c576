"""Exports models to other runtimes, and verifies each file against the Keras model."""
