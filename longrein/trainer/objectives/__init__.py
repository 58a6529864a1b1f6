"""Objectives: what a training step loads and minimizes. `base.py` has the interface."""
