"""Errors, settings, file I/O, geometry and progress. Nothing here imports torch."""
