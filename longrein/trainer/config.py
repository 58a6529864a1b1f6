"""The `[trainer]` table."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from longrein.core.config import Config, optional_table
from longrein.trainer.algorithms.advantages import Advantage
from longrein.trainer.algorithms.losses import Loss


class TrainerConfig(Config):
    backend: Literal["fsdp"] = "fsdp"
    ranks: PositiveInt = 1
    """Processes that share the model, each with a GPU of its own if there are any."""
    env: dict[str, str] = {}
    """Added to their environment, such as CUDA_VISIBLE_DEVICES."""
    learning_rate: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in one forward pass. A longer sequence gets a pass to itself."""
    advantage: Advantage = optional_table()
    loss: Loss = optional_table()
    checkpoint_every: PositiveInt = 10
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: PositiveInt = 2
    snapshot_every: PositiveInt = 50
    """Steps between full copies of the weights, from which a new engine catches up."""
