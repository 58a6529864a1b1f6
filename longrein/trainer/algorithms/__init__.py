"""The mathematics of a policy-gradient step: advantages, losses, corrections, penalties and reductions.

Each is a pure function of tensors, and knows nothing of backends or ranks. In shapes, `[targets]` has one value for
each trained token, and `[episodes]` one for each episode of the step.

The controller reads these classes as config and does not import torch, so they use only the methods of tensors.
"""
