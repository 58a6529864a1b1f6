"""Weights in FP8 or INT4: their arithmetic, and the checkpoints that hold them."""
