"""A world of trainer ranks for the tests. Each runs one function of this module on every case."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from longrein.trainer.backends.collectives import TorchCollectives
from longrein.trainer.backends.fsdp import FsdpBackend
from longrein.trainer.backends.parallel_dims import ParallelDims, join
from longrein.trainer.backends.scorer import Scorer
from longrein.trainer.backends.shared_base import AdapterPolicy, SharedBase
from longrein.trainer.backends.tensors import named
from longrein.trainer.config import Lora, TrainerConfig
from longrein.trainer.objectives.experience import experience_of
from longrein.trainer.objectives.policy_gradient import PolicyGradient
from longrein.trainer.worker import policy_of
from longrein.types.errors import LongreinError
from longrein.weights.publisher import PublisherContext, StorePublisher
from longrein.weights.store import WeightStore
from tests.support.commands import REPOSITORY
from tests.trainer.episodes import as_played


def each_layout(layouts, area):
    """Their names as parameters. More ranks than two are slow on two cores, so those are real tests of the area."""
    slow = pytest.mark.real(area=area)
    return [pytest.param(name, marks=slow if layout.get("ranks", 1) > 2 else ()) for name, layout in layouts.items()]


def on_ranks(layout, cases, gpu=False):
    """`layout` has keys of [trainer], and each case is a function, or the name of one here, and its arguments."""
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


def learner_for(world, layout, model, table):
    config = TrainerConfig.model_validate(layout | table)
    torch.manual_seed(0)
    teacher = Path(config.teacher.model) if config.teacher else None
    return PolicyGradient.load(config, partial(policy_of, config=config, world=world), model, teacher)


def whole(tensors):
    return {name: tensor.detach().full_tensor().cpu() for name, tensor in tensors.items()}


def gradients(world, layout, model, table, groups, original=None):
    """Of each update of a step, with the weights held still.

    With `original`, it is as if training had begun there: that is the reference, and no head or adapter is at zero.
    """
    config, found = TrainerConfig.model_validate(layout | table), []
    with patch("longrein.trainer.backends.fsdp.Scorer", woken if original else Scorer):
        learner = learner_for(world, layout, model, table)
    if original and learner.reference and not config.lora:
        learner.reference = FsdpBackend(original, config, world, frozen=True).forward
    for name, policy in {"": learner.policy, "critic ": learner.critic}.items():
        if policy is not None:
            policy.optim_step = lambda _, name=name, policy=policy: take_gradient(policy, name, found)
    torch.manual_seed(1)
    metrics = learner.step(experience_of(*as_played(groups)), 1.0).metrics
    return {"gradients": found, "metrics": metrics, "obstacle": learner.policy.obstacle}


def woken(model, head):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or name == "score.weight":
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 50)
    return Scorer(model, head)


def steps(world, layout, model, table, groups, load=None, save=None):
    """Two steps. It saves between them, or it loads such a checkpoint in place of the first."""
    learner, experience = learner_for(world, layout, model, table), experience_of(*as_played(groups))
    exported = {"first": bits_of(learner.policy)}
    if load:
        learner.policy.load(load)
    else:
        learner.step(experience, 1.0)
    writing = save and learner.policy.save(save)
    exported["middle"] = bits_of(learner.policy)
    metrics = learner.step(experience, 1.0).metrics
    if writing:
        writing.result()
    return exported | {"last": bits_of(learner.policy), "metrics": metrics, "folder": save}


def publisher_in(folder, export_weights):
    context = PublisherContext(
        store=WeightStore(folder / "weights"),
        scratch=folder,
        snapshot_every=50,
        export_weights=export_weights,
        collectives=TorchCollectives(),
    )
    return StorePublisher(context)


def publishes(world, layout, model, table, groups, folder):
    """Publish version 0, take a step and publish version 1. Then resume from a checkpoint, as new ranks would."""

    def publisher_of(learner):
        return publisher_in(folder, learner.policy.export_weights)

    learner = learner_for(world, layout, model, table)
    publisher = publisher_of(learner)
    publisher.start(0)
    metrics = learner.step(experience_of(*as_played(groups)), 1.0).metrics
    publisher.publish(1)
    learner.policy.save(folder / "checkpoint").result()

    resumed = learner_for(world, layout, model, table)
    resumed.policy.load(folder / "checkpoint")
    return {
        "metrics": metrics,
        "trained": whole(learner.policy.trained),
        "adapter": learner.policy.adapter,
        "resumed": publisher_of(resumed).start(1),
    }


def disagrees(world, layout, exports, folder):
    """Start a publisher on each rank's own list of (name, size). Returns every rank's error."""
    tensors = [named(name, torch.zeros(size)) for name, size in exports[dist.get_rank()]]
    message = None
    try:
        publisher_in(folder, lambda: tensors).start(0)
    except LongreinError as error:
        message = str(error)
    return TorchCollectives().gather(message, str | None)


def adapters(world, layout, model, groups, save):
    """Two on one base take a step in turns, and a pass fails between. Gives what each holds, and its next gradient."""
    config, batch = (
        TrainerConfig.model_validate(layout | {"micro_batch_tokens": 200}),
        experience_of(*as_played(groups)).batch,
    )
    base, settings = SharedBase(model, config, world), [Lora(rank=2), Lora(rank=3, modules=["v_proj", "lm_head"])]
    policies, found = [AdapterPolicy(base, each, config, 0) for each in settings], []
    for policy in policies:
        policy.forward_backward(batch, lambda scores, *_: scores.sum())
    for number, policy in enumerate(policies):
        policy.optim_step(1e-2)
        policy.save(save / str(number)).result()
        policies[number] = AdapterPolicy(base, settings[number], config, 1)
        policies[number].load(save / str(number))
    for policy in policies:
        with suppress(ZeroDivisionError):
            policy.forward_backward(batch, lambda *_: 1 / 0)
        policy.forward_backward(batch, lambda scores, *_: scores.sum())
    for policy in policies:
        held, gradient = (policy._factors(each.to_local().cpu()) for each in (policy._flat, policy._flat.grad))
        found.append((policy.adapter, held, gradient))
    return found


def bits_of(policy):
    return {tensor.name: tensor.bits.copy() for tensor in policy.export_weights()}


def take_gradient(policy, prefix, found):
    found.append(whole({prefix + name: each.grad for name, each in policy.trained.items()}))
    for each in policy.trained.values():
        each.grad = None
    return 1.0


def main(scratch, rank):
    layout, cases = pickle.loads((scratch / "cases").read_bytes())
    config = TrainerConfig.model_validate(layout)
    world = ParallelDims(config, join(f"file://{scratch}/meet", rank, config.ranks, rank))
    # All of torch's collectives on objects come down to this, whichever library calls them.
    with patch("torch.distributed.distributed_c10d._tensor_to_object", side_effect=AssertionError("A rank unpickled.")):
        results = [globals().get(name, name)(world, layout, *arguments) for name, *arguments in cases]
    if rank == 0:
        (scratch / "results").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
