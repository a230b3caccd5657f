"""Prediction on images that are too large to shrink. docs/predict.md describes the behaviour."""
