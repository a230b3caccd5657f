"""Sampling, caching and augmenting training batches."""
