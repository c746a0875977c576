"""The run directory: its files, its formats, and the migrations between them."""
