"""The release, and the format of the run directories and recipes that it saves."""

__version__ = "0.3.0"
FORMAT = 3
