"""The settings in which runs differ, without any value that could be a secret."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longrein.config.redaction import comparable_settings
from longrein.runtime.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class _ComparedValue:
    value: Any
    """The value as `comparable_settings` gives it."""
    salt: str | None
    """The salt of its digest, if the run stored one in place of a key."""

    @property
    def is_hidden(self) -> bool:
        return isinstance(self.value, dict)


def differences(runs: Mapping[str, RunFolder]) -> dict[str, Any]:
    """Return a row for each setting that differs, with a text for each run that has a config, or None if unset."""
    configs = {}
    for name, run in runs.items():
        config = _settings_of(run)
        if config:
            configs[name] = config
    keys = dict.fromkeys(key for config in configs.values() for key in config if key != "run_dir")
    rows = []
    for key in keys:
        settings = [config.get(key) for config in configs.values()]
        if any(setting != settings[0] for setting in settings):
            rows.append({"key": key, "values": _texts(settings)})
    return {"runs": list(configs), "settings": rows}


def _settings_of(run: RunFolder) -> dict[str, _ComparedValue]:
    stored = run.secret_digests()
    values = comparable_settings(run.settings(), stored.digests)
    settings = {}
    for key, value in values.items():
        settings[key] = _ComparedValue(value=value, salt=stored.salt if key in stored.digests else None)
    return settings


def _texts(settings: list[_ComparedValue | None]) -> list[str | None]:
    """Return the text of each run's value. Hidden ones whose digests can be compared get a number."""
    hidden = [setting for setting in settings if setting and setting.is_hidden]
    digests = list(dict.fromkeys(setting.value["hidden"] for setting in hidden))
    can_compare = len({setting.salt for setting in hidden}) == 1

    def text(setting: _ComparedValue) -> str:
        if not setting.is_hidden:
            return setting.value if isinstance(setting.value, str) else json.dumps(setting.value, default=str)
        if not can_compare:
            return "may differ"
        return f"differs (value {digests.index(setting.value['hidden']) + 1})"

    return [text(setting) if setting else None for setting in settings]
