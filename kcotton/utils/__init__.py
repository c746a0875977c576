"""Errors, files, logging, threads, and the backend that Keras runs on."""
