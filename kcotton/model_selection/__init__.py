"""Duplicate detection, leak checks, and grouped splits and folds."""
