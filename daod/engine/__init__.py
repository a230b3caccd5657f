"""The trainer, the training loop, the optimizer, EMA, checkpoints and metrics."""
