"""What the ranks run to compare backends. Tensors come back under the names of the model's files."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.core_model_loading import revert_weight_conversion

from longrein.models.files import ModelFiles
from longrein.models.lora import peft_name
from longrein.runtime.remote_folder import RemoteFolder
from longrein.trainer.backends.fsdp.model import FsdpModel
from longrein.trainer.backends.torch_common.collectives import TorchCollectives
from longrein.trainer.backends.torch_common.pretrained import part_of
from longrein.trainer.backends.torch_common.tensors import StoredTensors
from longrein.trainer.batch import Cotangents
from longrein.weights.export import EXPORT
from longrein.weights.quantized_export import QuantizedExport
from tests.trainer.contract import BATCH, COTANGENTS
from tests.trainer.ranks import algorithm_for, batch_of, bits_of, configured, experience_on, publisher_in, sum_of_scores


def state_of(policy, kind):
    """Return the master weights, or one of Adam's moments."""
    if isinstance(policy, FsdpModel):
        state = {
            key.rpartition(":")[0]: tensor.full_tensor().cpu().clone()
            for key, tensor in policy._optimizer.tensors().items()
            if key.endswith(kind)
        }
        if not policy.adapter_config:
            return revert_weight_conversion(policy._model, state)
    else:
        state = megatron_state(policy, kind)
    return {peft_name(name) if policy.adapter_config else name: tensor for name, tensor in state.items()}


def megatron_state(policy, kind):
    from longrein.trainer.backends.megatron.checkpoint import CheckpointReader

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(TorchCollectives().share(scratch, str))
        policy.save(folder).result()
        dist.all_reduce(torch.zeros(1))
        reader = CheckpointReader(StoredTensors(folder), policy._text_config)

        def values(parameter):
            return reader.read(parameter, kind, 0, parameter.tensor.numel()).view(parameter.tensor.shape)

        state = {
            name: tensor.cpu() for name, tensor in policy.catalog.gather(values, torch.float32, policy._dims.device)
        }
        dist.all_reduce(torch.zeros(1))
    return state


def load_as_a_node(policy, checkpoint):
    """Load a copy of a checkpoint that has only the files which this rank asks for. Returns their names."""
    remote = RemoteFolder(url=f"file://{checkpoint}", checksums={}, fix="")
    with tempfile.TemporaryDirectory() as node:
        copy = Path(node, "checkpoint")
        remote.outline(copy)
        files = policy.files_to_load(copy)
        remote.fetch(copy, files)
        policy.load(copy)
    return [file.name for file in files]


def files_of_each_rank(runtime, layout, model, checkpoint):
    """Save a checkpoint, and return the files that each rank needs to load it again."""
    policy = algorithm_for(runtime, layout, model, {}).policy
    policy.save(checkpoint).result()
    dist.barrier()
    return runtime.collectives.gather(load_as_a_node(policy, checkpoint), list[str])


def three_steps(runtime, layout, model, table, groups, load=None, save=None):
    """Take three steps, and save after the second. Or load such a checkpoint in place of the first two.

    With no momentum and no clipping in `table`, Adam's first moment is the gradient.
    """
    algorithm = algorithm_for(runtime, layout, model, table)
    experience = experience_on(runtime, groups, routed=algorithm.config.experts.replay)
    trained = {"policy": algorithm.policy} | ({"critic": algorithm.critic} if algorithm.critic else {})
    if table.get("lora"):
        set_adapters(trained.values())
    result = {
        "output": algorithm.policy.forward(experience.batch.for_backend()),
        "first": bits_of(algorithm.policy),
        "start": state_of(algorithm.policy, "master"),
    }
    for step in (3,) if load else (1, 2, 3):
        for name, policy in trained.items():
            if load:
                load_as_a_node(policy, load / name)
            elif save and step == 3:
                policy.save(save / name).result()
        torch.manual_seed(step)
        result["metrics", step] = algorithm.step(experience, 1.0).metrics
        result["gradient", step] = {name: state_of(policy, "exp_avg") for name, policy in trained.items()}
    return result | {"weights": state_of(algorithm.policy, "master"), "last": bits_of(algorithm.policy)}


def set_adapters(policies):
    """Give each backend the same adapter, which is not zero."""

    def values(name, shape):
        seed = sum(peft_name(name).encode())
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 20

    def megatron_values(held, kind):
        if kind != "master":
            return torch.zeros(())
        spec = held.parameter.spec
        indices = spec.part_indices(held.parameter.part, held.parameter.parts)
        return part_of(values(spec.name, spec.shape), indices).ravel()[held.start : held.end]

    for policy in policies:
        optimizer = policy._optimizer
        if isinstance(policy, FsdpModel):
            for name, master in optimizer.masters.items():
                master.to_local().data.copy_(values(name, master.shape))
            optimizer._round_into_parameters()
        else:
            optimizer.assign(0, megatron_values)


def a_step_that_is_not_finite(runtime, layout, model, groups):
    """Return that step's norm, whether the weights stayed as they were, and the next step's norm."""
    policy = algorithm_for(runtime, layout, model, {}).policy
    batch = batch_of(groups)
    before = bits_of(policy)
    policy.forward_backward(batch, lambda _, scores, __: Cotangents(scores=np.full_like(scores, np.inf)))
    skipped_norm = policy.optim_step(1e-2)
    after = bits_of(policy)
    policy.forward_backward(batch, sum_of_scores)
    return skipped_norm, all((after[name] == before[name]).all() for name in before), policy.optim_step(1e-2)


def one_published_step(runtime, layout, model, table, groups, folder):
    """Publish version 0 in `folder`, take a step and publish version 1."""
    algorithm = algorithm_for(runtime, layout, model, table)
    policy = algorithm.policy
    if table.get("lora"):
        set_adapters([policy])
    experience = experience_on(runtime, groups, routed=algorithm.config.experts.replay)
    publisher = publisher_in(runtime, folder, policy.export_weights, policy.export_shards)
    publisher.start(0)
    output = policy.forward(experience.batch.for_backend())
    algorithm.step(experience, 1.0)
    publisher.publish(1)
    return {
        "output": output,
        "gradient": state_of(policy, "exp_avg"),
        "weights": state_of(policy, "master"),
        "adapter": policy.adapter_config,
        "store": folder / "weights",
    }


def resumed_export(runtime, layout, model, checkpoint):
    """Return what a model exports once it has loaded a checkpoint."""
    policy = algorithm_for(runtime, layout, model, {}).policy
    load_as_a_node(policy, checkpoint)
    return bits_of(policy)


def traffic_of(runtime, layout, model, bucket_elements):
    """Return the elements that each rank reads as it loads a frozen model, and an export with its broadcasts."""
    sizes = []

    def counted(read):
        def count(*args, **kwargs):
            tensor = read(*args, **kwargs)
            sizes.append(tensor.numel())
            return tensor

        return count

    with patch.multiple(
        StoredTensors, __getitem__=counted(StoredTensors.__getitem__), rows=counted(StoredTensors.rows)
    ):
        policy = configured(runtime, layout, {}).load_model(model, frozen=True)
    with (
        patch("longrein.trainer.backends.megatron.catalog.BUCKET_ELEMENTS", bucket_elements),
        patch("torch.distributed.broadcast", wraps=dist.broadcast) as broadcast,
    ):
        exported = bits_of(policy)
    return {"read": runtime.collectives.gather(sum(sizes), int), "broadcasts": broadcast.call_count, "bits": exported}


def surviving_activations(runtime, layout, model, groups):
    """Return how many inputs the MLPs had in a pass with activation checkpointing, and how many are still in memory."""
    policy = algorithm_for(runtime, layout, model, {"activation_checkpointing": True}).policy
    storages = []
    for layer in policy.family.model.get_decoder().layers:
        layer.mlp.register_forward_pre_hook(lambda _, args: storages.append(StorageWeakRef(args[0].untyped_storage())))
    policy.forward_backward(batch_of(groups), sum_of_scores)
    return len(storages), sum(not storage.expired() for storage in storages)


def quantized_steps(runtime, layout, served, table, folder):
    """Publish a quantized model and two small steps of it. Then take the second again, from a checkpoint."""
    runtime = configured(runtime, layout, table)
    transform = EXPORT if table.get("lora") else QuantizedExport(ModelFiles(served))

    def step(policy):
        policy.forward_backward(
            BATCH, lambda index, *_: Cotangents(scores=COTANGENTS[0, index], entropies=COTANGENTS[1, index])
        )
        return policy.optim_step(3e-4)

    torch.manual_seed(0)
    policy = runtime.load_model(served)
    result = {"first": policy.forward(BATCH), "reference": runtime.load_model(served, frozen=True).forward(BATCH)}
    publisher = publisher_in(runtime, folder, policy.export_weights, policy.export_shards, transform)
    publisher.start(0)
    result["norm"] = step(policy)
    publisher.publish(1)
    policy.save(folder / "checkpoint").result()
    step(policy)
    result["checksum"] = publisher.publish(2).checksum

    resumed = runtime.load_model(served)
    resumed.load(folder / "checkpoint")
    step(resumed)
    result["resumed"] = (
        publisher_in(runtime, folder, resumed.export_weights, resumed.export_shards, transform).start(2).checksum
    )
    return result | {
        "last": policy.forward(BATCH),
        "held": bits_of(policy),
        "adapter": policy.adapter_config,
        "folder": folder,
    }
