"""One rank of a world that computes gradients for the tests. Its arguments are pickled in a file."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from longrein.trainer.backends.fsdp import FsdpPolicy
from longrein.trainer.config import TrainerConfig
from longrein.trainer.step import accumulate


def main(scratch, rank, world, device):
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{scratch}/meet", rank=rank, world_size=world)
    results = []
    for folder, samples, budget in pickle.loads((scratch / "cases").read_bytes()):
        config = TrainerConfig(micro_batch_tokens=budget, learning_rate=1e-3)
        policy = FsdpPolicy(folder, config, torch.device(device, 0) if device == "cuda" else torch.device("cpu"))
        exported = {tensor.name: tensor.bits.tobytes() for tensor in policy.export_weights()}
        metrics = accumulate(policy, samples, config)
        gradients = {name: gradient.full_tensor().cpu() for name, gradient in policy.gradients().items()}
        policy.optim_step()
        policy.save(scratch / "saved")
        restored = FsdpPolicy(folder, config, policy.device)
        restored.load(scratch / "saved")
        ends = []
        for each in (policy, restored):
            accumulate(each, samples, config)
            each.optim_step()
            ends.append(torch.cat([master.detach().full_tensor().cpu().ravel() for master in each.masters.values()]))
        results.append({"gradients": gradients, "metrics": metrics, "exported": exported, "ends": ends})
    if rank == 0:
        (scratch / "results").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
