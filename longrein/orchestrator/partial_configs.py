"""The parts of a run's config that a command can use alone, such as `longrein harness check` or `longrein engine`."""

from collections.abc import Sequence
from pathlib import Path

from longrein.config.base import Config, FromCommandLine, ReachesAgents, optional_table
from longrein.config.loading import read_table, validate_table
from longrein.config.redaction import SecretsConfig
from longrein.engines.config import Engine
from longrein.harnesses.base import AnyHarness
from longrein.orchestrator.config import RunConfig
from longrein.sandboxes.base import SandboxConfig
from longrein.telemetry.config import TelemetryConfig
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.types.errors import LongreinError


class HarnessConfig(Config):
    """The part of a run's config that `longrein harness check` uses. Each key means what it does in a run's."""

    harness: ReachesAgents[AnyHarness]
    sandbox: ReachesAgents[SandboxConfig] = optional_table()
    history: HistoryMode = "sent"
    secrets: SecretsConfig | None = None


def load_harness(name: str, overrides: Sequence[str]) -> HarnessConfig:
    """Load a harness by its kind, or from a TOML file, which may be a whole run's config."""
    if not name.lower().endswith(".toml"):
        return validate_table({"harness": {"kind": FromCommandLine(name)}}, overrides, HarnessConfig)
    file = Path(name)
    unused = RunConfig.model_fields.keys() - HarnessConfig.model_fields.keys()
    table = {key: value for key, value in read_table(file).items() if key not in unused}
    return validate_table(table, overrides, HarnessConfig, file=file)


def load_engine(settings: Sequence[str]) -> Engine:
    """Make the `[engine]` table alone, from `key=value` arguments."""
    if any(setting.partition("=")[0].strip() == "url" for setting in settings):
        raise LongreinError("url names a running `longrein engine`, so it belongs in a run's config.")
    return validate_table({}, settings, Engine)  # type: ignore[type-abstract]


def telemetry_of(otlp: str | None) -> TelemetryConfig:
    """Make the `[telemetry]` table for a command that has an `--otlp` flag in place of a config."""
    return validate_table({"otlp": otlp}, (), TelemetryConfig)
