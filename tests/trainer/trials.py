"""What the ranks run to compare backends. Tensors come back under the names of the model's files."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.core_model_loading import revert_weight_conversion

from longrein.trainer.backends.collectives import TorchCollectives
from longrein.trainer.backends.fsdp import FsdpBackend
from longrein.trainer.backends.lora import saved_name
from longrein.trainer.objectives.experience import experience_of
from tests.trainer.episodes import as_played
from tests.trainer.ranks import bits_of, learner_for


def state_of(policy, kind):
    """The master weights, or one of Adam's moments."""
    if isinstance(policy, FsdpBackend):
        state = {key.rpartition(":")[0]: each for key, each in policy._optimizer._state().items() if key.endswith(kind)}
        whole = {name: each.full_tensor().cpu().clone() for name, each in state.items()}
        if policy.adapter:
            return {saved_name(name): each for name, each in whole.items()}
        return revert_weight_conversion(policy._model, whole)
    from longrein.trainer.backends.megatron.checkpoint import Saved

    with tempfile.TemporaryDirectory() as scratch:
        policy.save(folder := Path(TorchCollectives().share(scratch, str))).result()
        dist.all_reduce(torch.zeros(1))
        saved = Saved(folder)

        def values(slot):
            return saved.read(slot, kind, 0, slot.tensor.numel()).view(slot.tensor.shape)

        whole = policy.catalogue.gathered(values, torch.float32, policy._world.device)
        found = {saved_name(name) if policy.adapter else name: each.cpu() for name, each in whole}
        dist.all_reduce(torch.zeros(1))
    return found


def three_steps(world, layout, model, table, groups, load=None, save=None):
    """With no momentum and no clipping in `table`, Adam's first moment is the gradient.

    It saves after the second step, or it loads such a checkpoint in place of the first two.
    """
    learner = learner_for(world, layout, model, table)
    experience = experience_of(*as_played(groups), routed=learner.config.experts.replay)
    trained = {"policy": learner.policy} | ({"critic": learner.critic} if learner.critic else {})
    if table.get("lora"):
        wake_adapters(trained.values())
    output = learner.policy.forward(experience.batch)
    found = {"first": bits_of(learner.policy), "output": output, "start": state_of(learner.policy, "master")}
    for step in (3,) if load else (1, 2, 3):
        for name, policy in trained.items():
            if load:
                policy.load(load / name)
            elif save and step == 3:
                policy.save(save / name).result()
        torch.manual_seed(step)
        found["metrics", step] = learner.step(experience, 1.0).metrics
        found["gradient", step] = {name: state_of(policy, "exp_avg") for name, policy in trained.items()}
    return found | {"weights": state_of(learner.policy, "master"), "last": bits_of(learner.policy)}


def wake_adapters(policies):
    """Gives each backend the same adapter, which is not zero."""

    def values(name, shape):
        seed = sum(saved_name(name).encode())
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 20

    for policy in policies:
        optimizer = policy._optimizer
        if isinstance(policy, FsdpBackend):
            for name, master in optimizer.masters.items():
                master.to_local().data.copy_(values(name, master.shape))
            optimizer._round()
        else:

            def assigned(own, kind):
                whole = values(own.slot.shape.name, own.slot.shape.whole)
                return whole.ravel()[own.start : own.end] * (kind == "master")

            optimizer.assign(0, assigned)


def a_step_that_is_not_finite(world, layout, model, groups):
    policy, batch = learner_for(world, layout, model, {}).policy, experience_of(*as_played(groups)).batch
    before = bits_of(policy)
    policy.forward_backward(batch, lambda scores, *_: scores.sum() * torch.inf)
    skipped, after = policy.optim_step(1e-2), bits_of(policy)
    policy.forward_backward(batch, lambda scores, *_: scores.sum())
    return skipped, all((after[name] == before[name]).all() for name in before), policy.optim_step(1e-2)


def refusal_of(world, layout, model):
    try:
        learner_for(world, layout, model, {})
    except Exception as error:  # noqa: BLE001
        return error
