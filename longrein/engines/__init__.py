"""Inference engines: starting them, sampling from them, and keeping them at the trainer's weights."""
