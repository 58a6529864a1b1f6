"""Training backends: what holds a model and computes its gradient. `base.py` is the interface."""
