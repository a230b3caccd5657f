"""Faster R-CNN with fixed shapes."""
