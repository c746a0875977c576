"""Scores, their intervals, paired tests and costs."""
