"""Checking that a model, and any teacher, can be trained as the config says, and fetching their weights."""

from longrein.models.files import ModelFiles
from longrein.models.tokenizer import read_tokenizer
from longrein.trainer.algorithms.recipe import Experts
from longrein.trainer.backends.base import Head
from longrein.trainer.config import BackendConfig, TrainerConfig
from longrein.trainer.layouts import experts_of
from longrein.types.errors import LongreinError
from longrein.weights.dequantize import convertible_scheme, dequantized


def fetch_trainable(name: str, config: BackendConfig, *, teaches: bool = False, head: Head = "tokens") -> ModelFiles:
    """Fetch a model's weights in bf16. A model that cannot be trained as the config says is refused before that."""
    config.backend.check_installed()
    files = ModelFiles.find(name, weights=False)
    _check_config(name, files, config, teaches=teaches)
    # Building the model takes seconds. With no download or conversion to wait for, the ranks refuse it as soon.
    if convertible_scheme(files) or not files.has_weights:
        _check_architecture(files, config, teaches=teaches, head=head)
    return dequantized(ModelFiles.find(name, weights=True))


def check_trainable(name: str, config: BackendConfig, *, teaches: bool = False) -> None:
    """Refuse a model that cannot be trained as the config says. This reads only the model's config."""
    files = ModelFiles.find(name, weights=False)
    _check_config(name, files, config, teaches=teaches)
    convertible_scheme(files)
    _check_architecture(files, config, teaches=teaches, head="tokens")


def _check_config(name: str, files: ModelFiles, config: BackendConfig, *, teaches: bool) -> None:
    model_config = files.text_config
    config.check_layout(model_config)
    sets_experts = isinstance(config, TrainerConfig) and config.experts != Experts()
    if sets_experts and not teaches and not experts_of(model_config):
        raise LongreinError(f"{name} has no experts. Remove [trainer.experts].")


def _check_architecture(files: ModelFiles, config: BackendConfig, *, teaches: bool, head: Head) -> None:
    config.backend.check_model(config, files.folder, head=head)
    if isinstance(config, TrainerConfig) and config.has_critic and not teaches:
        config.backend.check_model(config, files.folder, head="scalar")


def fetch_teacher(config: TrainerConfig, student: ModelFiles) -> str | None:
    """Fetch the model to distill from and return its folder, or None if the config has no teacher."""
    if config.teacher is None:
        return None
    check_vocabulary(ModelFiles.find(config.teacher.model, weights=False), student, "the student")
    return str(fetch_trainable(config.teacher.model, config, teaches=True).folder)


def check_vocabulary(model: ModelFiles, other: ModelFiles, other_name: str) -> None:
    """Refuse a model that could not score the other model's token ids."""
    vocabulary = read_tokenizer(model).get_vocab().items()
    other_vocabulary = read_tokenizer(other).get_vocab().items()
    differing = other_vocabulary - vocabulary
    if differing:
        token, _ = min(differing)
        raise LongreinError(
            f"{model.folder} has another vocabulary than {other_name}: {token!r} is not the same token. Use a "
            "model of the same family."
        )
