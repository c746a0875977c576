"""Class activation maps and their scores: `cam` for any model, and `explain` for a run."""
