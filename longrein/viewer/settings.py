"""The settings in which runs differ, without any value that could be a secret."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longrein.config.redaction import comparable_settings
from longrein.runtime.run_folder import RunFolder


@dataclass(frozen=True)
class _Setting:
    value: Any
    """As `comparable_settings` gives it."""
    salt: str | None
    """That of its digest, if the run stored one in place of a key."""

    @property
    def is_hidden(self) -> bool:
        return isinstance(self.value, dict)


def differences(runs: Mapping[str, RunFolder]) -> dict[str, Any]:
    """A row for each setting that differs, with a text for each run that has a config. None where it is not set."""
    configs = {name: config for name, run in runs.items() if (config := _settings_of(run))}
    keys = dict.fromkeys(key for config in configs.values() for key in config if key != "run_dir")
    rows = []
    for key in keys:
        settings = [config.get(key) for config in configs.values()]
        if any(setting != settings[0] for setting in settings):
            rows.append({"key": key, "values": _texts(settings)})
    return {"runs": list(configs), "settings": rows}


def _settings_of(run: RunFolder) -> dict[str, _Setting]:
    held = run.secret_digests()
    values = comparable_settings(run.settings(), held.digests)
    return {key: _Setting(value, held.salt if key in held.digests else None) for key, value in values.items()}


def _texts(settings: list[_Setting | None]) -> list[str | None]:
    """Hidden values are numbered, so that runs which share one can be told. That takes digests of one salt."""
    hidden = [setting for setting in settings if setting and setting.is_hidden]
    tokens = list(dict.fromkeys(setting.value["hidden"] for setting in hidden))
    can_compare = len({setting.salt for setting in hidden}) == 1

    def text(setting: _Setting) -> str:
        if not setting.is_hidden:
            return setting.value if isinstance(setting.value, str) else json.dumps(setting.value, default=str)
        return f"differs (value {tokens.index(setting.value['hidden']) + 1})" if can_compare else "may differ"

    return [text(setting) if setting else None for setting in settings]
