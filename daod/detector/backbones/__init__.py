"""Backbones: normalized images in, feature maps out, finest first."""
