"""Reads lesion masks and polygons, and converts them to label maps."""
