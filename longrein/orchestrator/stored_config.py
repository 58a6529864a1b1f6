"""A run's `config.toml`, which has no keys, and the digests by which a resume still notices that one has changed."""

import functools
import hashlib
import json
import re
import secrets
from contextlib import suppress
from typing import Any

import tomli_w

from longrein.config.base import Mark, flat, table_of
from longrein.config.fields import keys_marked
from longrein.config.redaction import redacted, without_keys
from longrein.orchestrator.config import LoopConfig
from longrein.redaction.key_patterns import HIDDEN
from longrein.runtime.files import atomically, cache_folder, write_record
from longrein.runtime.run_folder import RunFolder, SecretDigests
from longrein.telemetry.logs import log


def store_config(run: RunFolder, config: LoopConfig) -> None:
    stored = redacted(config)
    table = stored.table
    if config.file == run.config.resolve():  # Its values may be the user's only copy of them.
        table = _with_values_of(run.settings(), table, config.as_table())
    without = dict(flat(stored.table))
    if kept := [key for key, value in flat(table) if value != without[key]]:
        log.warning(f"{run.config} has what could be keys in {', '.join(kept)}. Take them out before you share it.")
    if stored.removed:
        salt = salt_of(run)
        digests = {key: digest(parts, salt) for key, parts in stored.removed.items()}
        write_record(run.secrets, SecretDigests(salt, digests), private=True)
        if left_out := [key for key in stored.removed if key not in kept]:
            log.info(f"The run does not store what could be keys in {', '.join(left_out)}.")
        on_command_lines = keys_marked(config, Mark.ON_COMMAND_LINE)
        for key in (key for key in stored.removed if key in on_command_lines):
            log.warning(f"Other users of this machine can read {key} in its list of processes. Give a key in `env`.")
    else:
        run.secrets.unlink(missing_ok=True)
    with atomically(run.config, private=True) as draft:
        draft.write_text(tomli_w.dumps(table))


def _with_values_of(written: Any, cleaned: Any, whole: Any) -> Any:
    """A value without its keys, but for those that were `written` in the file already."""
    if isinstance(whole, dict) and isinstance(written, dict):
        return {key: _with_values_of(written.get(key), cleaned[key], item) for key, item in whole.items()}
    if isinstance(whole, list) and isinstance(written, list) and len(written) == len(whole):
        return list(map(_with_values_of, written, cleaned, whole))
    return whole if written == whole else cleaned


def changed_settings(run: RunFolder, config: LoopConfig) -> dict[str, tuple[Any, Any]]:
    """By dotted key, the stored value and the given one, both without keys. If only a key differs, they are equal."""
    stored, held = redacted(config), run.secret_digests()
    settings, given = run.settings(), table_of(config, exclude_unset=True, exclude_none=True)
    old, new, whole = dict(flat(settings)), dict(flat(stored.table)), dict(flat(config.as_table()))
    changed = {}
    for key in old | new:
        if key not in old and _is_left_at_default(key, given, settings):  # An earlier release had no such setting.
            continue
        if key in held.digests and key in stored.removed:
            same_keys = held.digests[key] == digest(stored.removed[key], held.salt)
            same = same_keys and old.get(key) in (new[key], whole[key])  # The user may have put its keys back.
        else:
            same = key not in held.digests and _could_be(old.get(key), whole.get(key))
        if not same:
            changed[key] = without_keys(old.get(key), key), new.get(key)
    return changed


def _is_left_at_default(key: str, given: dict[str, Any], stored: dict[str, Any]) -> bool:
    """Whether the user has written neither this key nor a new table that brings it, such as `[trainer.lora]`."""
    for name, value in given.items():
        if key == name:
            return False
        if key.startswith(f"{name}.") and isinstance(value, dict):
            inner = stored.get(name)
            return isinstance(inner, dict) and _is_left_at_default(key.removeprefix(f"{name}."), value, inner)
    return True


def salt_of(run: RunFolder) -> str:
    """A run and its evaluations keep theirs for good. A new one gets the user's, so the viewer can compare runs."""
    run = RunFolder(run.run_dir)
    folders = [run, *map(RunFolder, sorted(run.evals.glob("*")))]
    return next(filter(None, (folder.secret_digests().salt for folder in folders)), None) or _users_salt()


def digest(parts: list[str], salt: str) -> str:
    """Slow to compute, so that whoever has the salt too cannot quickly try every short password."""
    return _scrypt(json.dumps(parts), salt)


@functools.lru_cache(1000)
def _scrypt(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=8).hex()


@functools.cache
def _users_salt() -> str:
    path, salt = cache_folder() / "salt", secrets.token_hex(16)
    with suppress(OSError):  # Without a cache, the run has a salt of its own.
        if path.exists():
            return path.read_text()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path, private=True) as draft:
            draft.write_text(salt)
    return salt


def _could_be(stored: Any, given: Any) -> bool:
    """Earlier releases left out some keys and kept no digest of them."""
    if stored == given:
        return True
    stored_text, given_text = (json.dumps(value, default=str) for value in (stored, given))
    pattern = ".*".join(map(re.escape, stored_text.split(HIDDEN)))
    return HIDDEN in stored_text and re.fullmatch(pattern, given_text) is not None
