"""The Python interface, which `kcotton` re-exports. Each command is one function here."""
