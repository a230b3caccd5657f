"""Prediction, test-time augmentation, teachers and pseudo-labels."""
