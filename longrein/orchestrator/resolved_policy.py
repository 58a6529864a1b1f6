"""A policy whose model has been found and checked."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

from longrein.engines.clients.hosted import require_litellm
from longrein.engines.config import HostedEngine
from longrein.models.files import ModelFiles
from longrein.orchestrator.parts import teacher_of, trainable
from longrein.orchestrator.policy_config import PolicyConfig
from longrein.runtime.temporary import temporary_folder
from longrein.testing import scripted_model
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trainer.config import Lora, TrainerConfig
from longrein.types.errors import LongreinError
from longrein.weights.adapters import read_adapter
from longrein.weights.dequantize import dequantized


@dataclass(frozen=True)
class ResolvedPolicy:
    name: str | None
    config: PolicyConfig
    files: ModelFiles
    model: ChatModel
    trainer: TrainerConfig | None
    """If this command trains it."""
    lora: Lora | None
    """The shape of the adapter that its engines get."""
    teacher: str | None = None

    @classmethod
    def check(
        cls, stack: AsyncExitStack, name: str | None, config: PolicyConfig, *, training: bool, here: bool
    ) -> Self:
        """It fetches no weights."""
        with naming(name):
            source, trainer = config.model, config.trainer if training else None
            if here:
                config.engine.check()
            if isinstance(config.engine, HostedEngine):
                if config.chat_template_kwargs:
                    raise LongreinError("A hosted model has no chat template here. Remove chat_template_kwargs.")
                require_litellm(config.model)
                scratch = stack.enter_context(temporary_folder())
                source = str(scripted_model.write_model(scratch / "model"))  # No token of it is ever stored.
            files, lora = ModelFiles.find(source, weights=False), trainer.lora if trainer else None
            if config.adapter:
                modules = (given := read_adapter(config.adapter)).get("target_modules")
                lora = Lora(rank=given["r"], modules=modules if isinstance(modules, list) else None)
            model = ChatModel.load(files, config.chat_template, config.chat_template_kwargs).require_readable_replies()
            return cls(name, config, files, model, trainer, lora)

    def with_weights(self) -> Self:
        with naming(self.name):
            if self.trainer:
                files = trainable(self.config.model, self.trainer)
                return replace(self, files=files, teacher=teacher_of(self.trainer, files))
            if self.hosted or (self.config.engine.url and not self.lora):
                return self
            files = ModelFiles.find(self.config.model, weights=True)
            return replace(self, files=dequantized(files) if self.lora else files)

    @property
    def fleet(self) -> object:
        """The same for policies that can share their engines."""
        return (self.files, repr(self.config.engine)) if self.config.keeps_model else self.name

    @property
    def hosted(self) -> tuple[str, int] | None:
        """The model and its context window, if someone else runs it."""
        engine = self.config.engine
        return (self.config.model, engine.context_window) if isinstance(engine, HostedEngine) else None


@contextmanager
def naming(policy: str | None) -> Iterator[None]:
    """So that an error says whose settings it is about."""
    try:
        yield
    except LongreinError as error:
        if policy is None:
            raise
        raise LongreinError(f"policies.{policy}: {error}") from error
