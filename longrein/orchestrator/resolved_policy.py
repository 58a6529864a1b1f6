"""A policy whose model has been found and checked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from longrein.engines.clients.hosted import require_litellm
from longrein.engines.config import HostedEngine
from longrein.models.draft_layouts import draft_layout
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import QuantizationFormat
from longrein.orchestrator.policy_config import PolicyConfig
from longrein.orchestrator.trainable import check_engine_takes_updates, fetch_teacher, fetch_trainable
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trainer.config import Lora, TrainerConfig
from longrein.types.errors import LongreinError
from longrein.types.turns import PolicyId
from longrein.weights.adapters import read_adapter
from longrein.weights.folders import base_quantization
from longrein.weights.quantize import as_served


@dataclass(frozen=True, kw_only=True)
class ResolvedPolicy:
    """A policy's config, with the files and the chat model that it names."""

    id: PolicyId
    config: PolicyConfig
    files: ModelFiles | None
    """The model's files, or None if someone else hosts it."""
    model: ChatModel | None
    """Its tokenizer and chat template, or None if someone else hosts it."""
    trainer: TrainerConfig | None
    """The trainer's settings, or None if this command does not train the policy."""
    lora: Lora | None
    """The shape of the adapter that its engines get, or None if they get whole weights."""
    teacher: str | None = None
    """The folder of the model to distill from."""

    @classmethod
    def check(cls, policy_id: PolicyId, config: PolicyConfig, *, training: bool, local: bool) -> Self:
        """Find the model and load its tokenizer and template, but fetch no weights.

        `local` says that its engines are to run on this machine, which is then checked too.
        """
        if local:
            config.engine.check()
        if isinstance(config.engine, HostedEngine):
            if config.chat_template_kwargs:
                raise LongreinError("A hosted model has no chat template here. Remove chat_template_kwargs.")
            require_litellm(config.model)
            return cls(id=policy_id, config=config, files=None, model=None, trainer=None, lora=None)
        files = ModelFiles.find(config.model, weights=False)
        trainer = config.trainer if training else None
        if trainer and local:
            trainer.weight_sync.check_installed()
        lora = trainer.lora if trainer else None
        if config.engine.draft_tokens:
            draft_layout(files)
            if trainer and not (trainer.draft_head or trainer.lora):
                raise LongreinError(
                    "engine.draft_tokens needs trainer.draft_head = true, or the head would fall behind the policy."
                )
        if config.adapter:
            lora = _shape_of_adapter(config.adapter)
        model = ChatModel.load(files, config.chat_template, config.chat_template_kwargs).require_readable_replies()
        return cls(id=policy_id, config=config, files=files, model=model, trainer=trainer, lora=lora)

    @property
    def quantization(self) -> QuantizationFormat | None:
        """The format that the model is trained in, or that its given adapter was."""
        if self.trainer:
            return self.trainer.quantization
        return base_quantization(self.config.adapter) if self.config.adapter else None

    def with_weights(self) -> Self:
        """Fetch the weights that this command needs, which may take long."""
        if self.files is not None and not self.files.has_weights:
            self.config.engine.check_model(self.files.folder)
        if self.trainer:
            check_engine_takes_updates(self.config.engine, self.trainer, self.require_files())
            files = fetch_trainable(self.config.model, self.trainer)
            check_engine_takes_updates(self.config.engine, self.trainer, files)  # Its tensors tell more.
            return replace(self, files=files, teacher=fetch_teacher(self.trainer, files))
        if self.files is None or (self.config.engine.url and not self.lora):
            return self
        files = ModelFiles.find(self.config.model, weights=True)
        return replace(self, files=as_served(files, self.quantization) if self.lora else files)

    def can_share_engines_with(self, other: "ResolvedPolicy") -> bool:
        """Return whether the same engines can serve both. Under an adapter, a quantized model has other files."""
        return self.config.can_share_engines_with(other.config) and self.files == other.files

    def require_files(self) -> ModelFiles:
        """Return the files of a policy that has engines or a trainer of ours."""
        assert self.files is not None, f"The policy {self.id} is hosted."
        return self.files


def _shape_of_adapter(folder: Path) -> Lora:
    adapter_config = read_adapter(folder)
    modules = adapter_config.get("target_modules")
    return Lora(rank=adapter_config["r"], modules=modules if isinstance(modules, list) else None)
