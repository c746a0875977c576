"""Reads directories, archives and tables into the sample table."""
