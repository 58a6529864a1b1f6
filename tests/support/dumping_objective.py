"""An objective through which a test sees the trainer's own weights, by another way than any transport's."""

import numpy as np

from longrein.trainer.objectives.sft import SFTObjective


class DumpingSFT(SFTObjective):
    def __init__(self, context):
        super().__init__(context)
        self._folder = context.job.folder.scratch
        self._rank = context.data_parallel.rank

    def evaluate(self, data):
        tensors = {tensor.name: tensor.bits.reshape(tensor.shape).copy() for tensor in self.policy.export_weights()}
        if self._rank == 0:
            np.savez(self._folder / "weights.npz", **tensors)
        return {}
