"""Prediction tasks: their targets, losses, decisions and metrics."""
