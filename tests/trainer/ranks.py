"""A world of trainer ranks for the tests. Each rank runs one function for every case, on its backend's runtime."""

import copy
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from longrein.models.lora import peft_name
from longrein.trainer.backends.base import RankContext
from longrein.trainer.backends.torch_common.tensors import named
from longrein.trainer.batch import Cotangents
from longrein.trainer.config import Lora, TrainerConfig
from longrein.trainer.objectives.experience import experience_of
from longrein.trainer.objectives.policy_gradient import PolicyGradient
from longrein.trainer.shares import StepShare
from longrein.types.errors import LongreinError
from longrein.weights.background import BackgroundPublisher
from longrein.weights.export import EXPORT
from longrein.weights.publisher import PublisherContext
from longrein.weights.store import WeightStore
from tests.support.commands import REPOSITORY
from tests.trainer.episodes import as_loaded


def slow_unless(is_default, *values):
    """Make a parameter that only the slow tier runs, unless it is one of the default cases."""
    return pytest.param(*values, marks=() if is_default else pytest.mark.slow)


def on_ranks(layout, cases, *, gpu=False):
    """Return each case's result. `layout` has keys of [trainer], and a case is a function and its arguments."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"NVIDIA_TF32_OVERRIDE": "0"} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "cases").write_bytes(pickle.dumps((layout, cases)))
        command = [sys.executable, "-m", "tests.trainer.ranks", scratch]
        ranks = [subprocess.Popen([*command, str(n)], env=env, cwd=REPOSITORY) for n in range(layout.get("ranks", 1))]
        try:
            assert [rank.wait(550) for rank in ranks] == [0] * len(ranks)
        finally:
            for rank in ranks:
                rank.kill()
        return pickle.loads(Path(scratch, "results").read_bytes())


def on_ranks_by_name(layout, cases):
    """Run a dict of cases, and return their results under the same keys."""
    return dict(zip(cases, on_ranks(layout, list(cases.values())), strict=True))


def configured(runtime, layout, table):
    """Return the same ranks under more keys of [trainer]. A process can join the others only once."""
    runtime = copy.copy(runtime)
    runtime.config = TrainerConfig.model_validate(layout | table)
    return runtime


def algorithm_for(runtime, layout, model, table):
    runtime = configured(runtime, layout, table)
    config = runtime.config
    torch.manual_seed(0)
    teacher = Path(config.teacher.model) if config.teacher else None
    return PolicyGradient.load(config, runtime.load_model, model, teacher)


def experience_on(runtime, groups, routed=False):
    """Make a step's experience as a run's rank does, which has read only its share of the episodes."""
    episodes, members = as_loaded(groups)
    share = {name: episodes[name] for name in StepShare.of(runtime.data_parallel).episodes(members)}
    return experience_of(share, members, routed=routed, ranks=runtime.data_parallel)


def batch_of(groups):
    return experience_of(*as_loaded(groups)).batch.for_backend()


def sum_of_scores(target_index, scores, entropies):
    return Cotangents(scores=np.ones_like(scores))


def gathered(tensors):
    return {name: tensor.detach().full_tensor().cpu() for name, tensor in tensors.items()}


def gradients(runtime, layout, model, table, groups, original=None):
    """Return the gradient of each update of a step on FSDP, with the weights held still.

    With `original`, it is as if training had begun there: that is the reference, and no head or adapter is at zero.
    """
    from longrein.trainer.backends.fsdp.scorer import Scorer

    def scorer_with_no_zeros(model, head):
        for name, parameter in model.named_parameters():
            if "lora_B" in name or name == "score.weight":
                generator = torch.Generator().manual_seed(sum(name.encode()))
                parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 50)
        return Scorer(model, head)

    with patch("longrein.trainer.backends.fsdp.model.Scorer", scorer_with_no_zeros if original else Scorer):
        algorithm = algorithm_for(runtime, layout, model, table)
    if original and algorithm.reference and not algorithm.config.lora:
        algorithm.reference = configured(runtime, layout, table).load_model(original, frozen=True).forward
    updates = []
    for prefix, policy in {"": algorithm.policy, "critic ": algorithm.critic}.items():
        if policy is not None:
            policy.optim_step = lambda _, prefix=prefix, policy=policy: take_gradient(policy, prefix, updates)
    torch.manual_seed(1)
    experience = experience_on(runtime, groups, routed=algorithm.config.experts.replay)
    return {
        "metrics": algorithm.step(experience, 1.0).metrics,
        "gradients": updates,
        "no tree": algorithm.policy.tree_unsupported_reason,
        "split": [name for name, parameter in algorithm.policy.trained.items() if is_split(parameter)],
    }


def is_split(parameter):
    """Return whether a rank computes with only a part of a parameter. FSDP's own division is the first."""
    return any(not placement.is_replicate() for placement in parameter.placements[1:])


def take_gradient(policy, prefix, updates):
    reached = {prefix + name: tensor.grad for name, tensor in policy.trained.items() if tensor.grad is not None}
    updates.append(gathered(reached))
    for parameter in policy.trained.values():
        parameter.grad = None
    return 1.0


def steps(runtime, layout, model, table, groups, load=None, save=None):
    """Take two steps, and save between them. Or load such a checkpoint in place of the first."""
    algorithm = algorithm_for(runtime, layout, model, table)
    experience = experience_of(*as_loaded(groups))
    exported = {"first": bits_of(algorithm.policy)}
    if load:
        algorithm.policy.load(load)
    else:
        algorithm.step(experience, 1.0)
    writing = save and algorithm.policy.save(save)
    exported["middle"] = bits_of(algorithm.policy)
    metrics = algorithm.step(experience, 1.0).metrics
    if writing:
        writing.result()
    return exported | {"last": bits_of(algorithm.policy), "metrics": metrics, "folder": save}


def publisher_in(runtime, folder, export_weights, export_shards=lambda _: None, transform=EXPORT):
    context = PublisherContext(
        store=WeightStore(folder / "weights"),
        scratch=folder,
        snapshot_every=50,
        export_weights=export_weights,
        collectives=runtime.collectives,
        export_shards=export_shards,
        transform=transform,
    )
    return BackgroundPublisher(context)


def publishes(runtime, layout, model, table, groups, folder):
    """Publish version 0, take a step and publish version 1. Then resume from a checkpoint, as new ranks would."""
    algorithm = algorithm_for(runtime, layout, model, table)
    publisher = publisher_in(runtime, folder, algorithm.policy.export_weights, algorithm.policy.export_shards)
    publisher.start(0)
    metrics = algorithm.step(experience_of(*as_loaded(groups)), 1.0).metrics
    publisher.publish(1)
    algorithm.policy.save(folder / "checkpoint").result()

    resumed = algorithm_for(runtime, layout, model, table)
    resumed.policy.load(folder / "checkpoint")
    return {
        "metrics": metrics,
        "trained": gathered(algorithm.policy.trained),
        "adapter": algorithm.policy.adapter_config,
        "resumed": publisher_in(runtime, folder, resumed.policy.export_weights, resumed.policy.export_shards).start(1),
    }


def disagrees(runtime, layout, exports, folder):
    """Start a publisher on each rank's own list of (name, size). Returns every rank's error."""
    tensors = [named(name, torch.zeros(size)) for name, size in exports[dist.get_rank()]]
    message = None
    try:
        publisher_in(runtime, folder, lambda: tensors).start(0)
    except LongreinError as error:
        message = str(error)
    return runtime.collectives.gather(message, str | None)


def adapters(runtime, layout, model, groups, save):
    """Step two adapters on one base in turns, with a pass that fails. Returns their factors and next gradients."""
    batch = batch_of(groups)
    base = configured(runtime, layout, {"micro_batch_tokens": 200}).load_shared_base(model)
    settings = [Lora(rank=2), Lora(rank=3, modules=["v_proj", "lm_head"])]
    policies = [base.new_adapter(lora, 0) for lora in settings]
    for policy in policies:
        policy.forward_backward(batch, sum_of_scores)
    for number, policy in enumerate(policies):
        policy.optim_step(1e-2)
        policy.save(save / str(number)).result()
        policies[number] = base.new_adapter(settings[number], 1)
        policies[number].load(save / str(number))
    for policy in policies:
        with suppress(ZeroDivisionError):
            policy.forward_backward(batch, lambda *_: 1 / 0)
        policy.forward_backward(batch, sum_of_scores)
    results = []
    for policy in policies:
        factors, gradient = (policy._factors(flat.to_local().cpu()) for flat in (policy._flat, policy._flat.grad))
        results.append((policy.adapter_config, factors, gradient))
    return results


def own_adapter(runtime, layout, model, groups):
    """Step a policy with `[trainer.lora]`. Returns its adapter's config, factors and next gradient."""
    policy = algorithm_for(runtime, layout, model, {"lora": {"rank": 3, "alpha": 5}}).policy
    batch = batch_of(groups)
    policy.forward_backward(batch, sum_of_scores)
    policy.optim_step(1e-2)
    policy.forward_backward(batch, sum_of_scores)
    factors = {peft_name(name): factor for name, factor in policy.trained.items()}
    return policy.adapter_config, gathered(factors), gathered({name: factor.grad for name, factor in factors.items()})


def bits_of(policy):
    return {tensor.name: tensor.bits.copy() for tensor in policy.export_weights()}


def main(scratch, rank):
    layout, cases = pickle.loads((scratch / "cases").read_bytes())
    config = TrainerConfig.model_validate(layout)
    runtime = config.backend.build(config, RankContext(rank=rank, rendezvous=f"file://{scratch}/meet", gpu=rank))
    # All of torch's collectives on objects come down to this, whichever library calls them.
    with patch("torch.distributed.distributed_c10d._tensor_to_object", side_effect=AssertionError("A rank unpickled.")):
        results = [function(runtime, layout, *arguments) for function, *arguments in cases]
    if rank == 0:
        (scratch / "results").write_bytes(pickle.dumps(results))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
