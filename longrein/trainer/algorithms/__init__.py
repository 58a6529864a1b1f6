"""Advantages, losses and what combines them: pure functions on tensors that know nothing of backends.

The controller reads these classes as config and does not import torch, so they use only the methods of tensors.
"""
