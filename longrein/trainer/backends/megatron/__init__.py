"""The backend on megatron-core, for models that need pipeline or expert parallelism."""

import warnings

import torch

# It warns at length about each optional library that it does without, and calls two collectives by their old names.
warnings.filterwarnings("ignore", module="megatron|mbridge")
warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated")
if not torch.cuda.is_available():
    import longrein.trainer.backends.megatron.cpu  # noqa: F401
