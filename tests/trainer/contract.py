"""What a rank does for the backends' contract. It uses only the public interface."""

from dataclasses import replace

import numpy as np

import longrein

LEARNING_RATE = 0.05
_RNG = np.random.default_rng(0)
_PROMPT = _RNG.integers(3, 200, 9)
_SEQUENCES = [np.concatenate([_PROMPT, _RNG.integers(3, 200, 6)]).astype("<i4") for _ in range(3)]
_INDICES = _RNG.permutation(12).reshape(3, 4)
BATCH = longrein.Batch(
    samples=[
        longrein.Sample(ids=ids, positions=np.array([8, 9, 12, 14]), target_index=index)
        for ids, index in zip(_SEQUENCES, _INDICES, strict=True)
    ],
    tokens=_RNG.integers(3, 200, 12),
    temperatures=_RNG.uniform(0.5, 1.5, 12).astype(np.float32),
)
"""Three samples fork at position 8, which predicts a target of each. The targets are in no order."""
COTANGENTS = _RNG.normal(size=(2, 12)).astype(np.float32)


def exported(model):
    return [replace(tensor, source=tensor.bits.copy()) for tensor in model.export_weights()]


def update(model, loss_calls):
    """Accumulate the scores' part of the gradient and the entropies' in two calls, and apply their sum."""

    def by_scores(index, scores, entropies):
        loss_calls.append((index, scores.copy(), entropies.copy()))
        return longrein.Cotangents(scores=COTANGENTS[0, index])

    def by_entropies(index, scores, entropies):
        return longrein.Cotangents(scores=np.zeros_like(scores), entropies=COTANGENTS[1, index])

    output = model.forward_backward(BATCH, by_scores)
    model.forward_backward(BATCH, by_entropies)
    return output, model.optim_step(LEARNING_RATE)


def take_turns(runtime, layout, folder, scratch):
    """Make `exercise`'s two updates as a colocated trainer does, and save between them while offloaded."""
    model = runtime.load_model(folder)
    frozen = runtime.load_model(folder, frozen=True)
    model.offload()
    frozen.offload()
    exports = []
    writes = []
    for step in range(2):
        model.onload()
        update(model, [])
        exports.append(exported(model))
        model.offload()
        writes.append(model.save(scratch / f"offloaded-{step}"))
    for write in writes:
        write.result()
    frozen.onload()

    resumed = runtime.load_model(folder)
    resumed.load(scratch / "offloaded-0")
    update(resumed, [])
    return {"exports": exports, "resumed": exported(resumed), "frozen": frozen.forward(BATCH)}


def exercise(runtime, layout, folder, scratch):
    """Make two updates with a save between them, and make the second again from that checkpoint."""
    model = runtime.load_model(folder)
    result = {"warnings": list(runtime.warnings), "loss calls": [], "exports": [exported(model)]}
    result["forward"] = model.forward(BATCH)
    result["frozen"] = runtime.load_model(folder, frozen=True).forward(BATCH)
    result["forward_backward"], first_norm = update(model, result["loss calls"])
    result["exports"].append(exported(model))
    writing = model.save(scratch / "checkpoint")
    _, second_norm = update(model, [])
    result["exports"].append(exported(model))
    result["norms"] = [first_norm, second_norm]
    result["trained forward"] = model.forward(BATCH)
    writing.result()

    resumed = runtime.load_model(folder)
    resumed.load(scratch / "checkpoint")
    result["loaded"] = exported(resumed)
    resumed.forward_backward(BATCH, lambda _, scores, __: longrein.Cotangents(scores=np.full_like(scores, np.nan)))
    result["skipped norm"] = resumed.optim_step(LEARNING_RATE)
    result["after the skipped step"] = exported(resumed)
    update(resumed, [])
    result["resumed"] = exported(resumed)
    return result
