"""An episode, as `GET /episodes/{id}` gives it, as Tinker's datums."""

from typing import Any

import tinker

from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY


def datums_of(episode: dict[str, Any], advantage: float, model: str | None) -> list[tinker.Datum]:
    """Make a datum of each of an episode's sequences.

    Each token that can be trained has the advantage in exactly one. The others have zeros, as a prompt does.
    """
    if episode["fault"] is not None:
        raise LongreinError(f"The episode {episode['id']} failed, so leave it out of its group: {episode['fault']}")
    turns = [turn for turn in episode["turns"] if not turn["side"] and model in (None, turn["policy"])]
    models = sorted({turn["policy"] for turn in turns})
    if len(models) > 1:
        raise LongreinError(f"The episode called {' and '.join(models)}. Name the one to train, as `model`.")
    other_temperatures = {turn["temperature"] for turn in turns} - {1}
    if other_temperatures:
        raise LongreinError(
            f"The harness sampled at temperature {min(other_temperatures)}, and Tinker's losses score at 1. "
            "Open the episode with temperature=1, which replaces the harness's."
        )
    datums = []
    for sequence in episode["sequences"]:
        ids = sequence["token_ids"]
        mask = sequence["loss_mask"][1:]
        if any(mask) and sequence.get("policy", DEFAULT_POLICY) in models:
            inputs: dict[str, Any] = {
                "target_tokens": ids[1:],
                "logprobs": [logprob * weight for logprob, weight in zip(sequence["logprobs"][1:], mask, strict=True)],
                "advantages": [advantage * weight for weight in mask],
            }
            datums.append(tinker.Datum(tinker.ModelInput.from_ints(ids[:-1]), inputs))
    return datums
