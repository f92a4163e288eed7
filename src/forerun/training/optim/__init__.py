"""Optimizers, learning-rate schedulers and the step budget."""
