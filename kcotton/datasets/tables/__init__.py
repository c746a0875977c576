"""Reads CSV, TSV, JSON Lines and Excel tables of photos. The entry point is `table.read_table`."""
