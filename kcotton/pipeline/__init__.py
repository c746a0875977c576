"""The stage runner: plans and executes the stages of a run, a study or a taught run."""
