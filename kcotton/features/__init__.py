"""Computes each photo's pixels and frozen features once."""
