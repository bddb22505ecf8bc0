"""Whole weights on chosen GPUs: a split, and its one-GPU case, `replicate`."""
