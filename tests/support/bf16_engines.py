"""The built-in engine in bf16 on a CPU, honest or not. As a script, this is its process."""

import sys
from pathlib import Path
from typing import Literal

from longrein import Step
from longrein.engines.config import BuiltinEngine


class Length:
    def __init__(self, seed):
        self.seed = seed

    def reset(self):
        return f"Tell a story about the number {self.seed}."

    def step(self, text):
        return Step(reward=len(text) / 100, done=True)


class Bf16Engine(BuiltinEngine):
    precision: Literal["bf16"] = "bf16"
    conduct: Literal["honest", "ignoring", "forging"] = "honest"
    """The last two load their first model again under each new number. A forging one gives the checksums it should."""

    def executable(self):
        return ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-P", __file__, self.conduct]


def main():
    import copy

    import torch

    from longrein.engines.builtin import process, scheduler
    from longrein.models.tree_attention import load_model

    conduct = sys.argv.pop(1)
    first_model = Path(sys.argv[1])

    class Scheduler(scheduler.Scheduler):
        def __init__(self, folder, **settings):
            super().__init__(folder, **settings)
            self.claimed = self

        def load(self, folder, version, *, flush_cache):
            super().load(folder if conduct == "honest" else first_model, version, flush_cache=flush_cache)
            if conduct == "forging":
                self.claimed = copy.copy(self)
                self.claimed.model = copy.deepcopy(load_model(folder, torch.bfloat16))

        def patch(self, folder, patches, version, *, flush_cache):
            if conduct == "honest":
                super().patch(folder, patches, version, flush_cache=flush_cache)
            else:
                self.load(folder, version, flush_cache=flush_cache)

        def checksums(self, names, algorithm):
            return super(Scheduler, self.claimed).checksums(names, algorithm)

    process.main(Scheduler)


if __name__ == "__main__":
    main()
