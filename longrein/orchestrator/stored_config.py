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
from longrein.config.redaction import Redacted, redacted, without_keys
from longrein.orchestrator.config import LoopConfig
from longrein.redaction.key_patterns import HIDDEN
from longrein.runtime.files import atomically, cache_folder, write_record
from longrein.runtime.run_folder import RunFolder, SecretDigests
from longrein.telemetry.logs import log


def store_config(run: RunFolder, config: LoopConfig) -> None:
    """Write a run's `config.toml` without its keys, and `secrets.json` with their digests."""
    stored = redacted(config)
    table = stored.table
    if config.file == run.config.resolve():  # Its values may be the user's only copy of them.
        table = _with_values_of(run.settings(), table, config.as_table())
    _report_keys(run, config, stored, table)

    if stored.removed:
        salt = salt_of(run)
        digests = {key: digest(parts, salt) for key, parts in stored.removed.items()}
        write_record(run.secrets, SecretDigests(salt=salt, digests=digests), private=True)
    else:
        run.secrets.unlink(missing_ok=True)
    with atomically(run.config, private=True) as draft:
        draft.write_text(tomli_w.dumps(table), encoding="utf-8")


def _report_keys(run: RunFolder, config: LoopConfig, stored: Redacted, table: dict[str, Any]) -> None:
    """Tell the user which settings look like keys, and where those can still be read once `table` is written."""
    cleaned = dict(flat(stored.table))
    kept = [key for key, value in flat(table) if value != cleaned[key]]
    if kept:
        log.warning(f"{run.config} has what could be keys in {', '.join(kept)}. Take them out before you share it.")
    left_out = [key for key in stored.removed if key not in kept]
    if left_out:
        log.info(f"The run does not store what could be keys in {', '.join(left_out)}.")
    on_command_lines = keys_marked(config, Mark.ON_COMMAND_LINE)
    for key in stored.removed:
        if key in on_command_lines:
            log.warning(f"Other users of this machine can read {key} in its list of processes. Give a key in `env`.")


def _with_values_of(written: Any, cleaned: Any, whole: Any) -> Any:
    """Return the `cleaned` value, but with the keys of the `whole` one that were `written` in the file already."""
    if isinstance(whole, dict) and isinstance(written, dict):
        return {key: _with_values_of(written.get(key), cleaned[key], item) for key, item in whole.items()}
    if isinstance(whole, list) and isinstance(written, list) and len(written) == len(whole):
        return list(map(_with_values_of, written, cleaned, whole))
    return whole if written == whole else cleaned


def changed_settings(run: RunFolder, config: LoopConfig) -> dict[str, tuple[Any, Any]]:
    """Return the stored and the given value of each setting that has changed, by dotted key.

    Both are without keys. So if only a key inside a setting differs, the two are equal.
    """
    stored_table = run.settings()
    stored_keys = run.secret_digests()
    written_by_user = table_of(config, exclude_unset=True, exclude_none=True)
    given = redacted(config)
    old = dict(flat(stored_table))
    new = dict(flat(given.table))
    new_with_keys = dict(flat(config.as_table()))

    changed = {}
    for key in old | new:
        if key not in old and _is_left_at_default(key, written_by_user, stored_table):
            continue  # An earlier release had no such setting.
        if key in stored_keys.digests and key in given.removed:
            same_keys = stored_keys.digests[key] == digest(given.removed[key], stored_keys.salt)
            same = same_keys and old.get(key) in (new[key], new_with_keys[key])  # The user may have put its keys back.
        else:
            same = key not in stored_keys.digests and _could_be(old.get(key), new_with_keys.get(key))
        if not same:
            changed[key] = without_keys(old.get(key), key), new.get(key)
    return changed


def _is_left_at_default(key: str, given: dict[str, Any], stored: dict[str, Any]) -> bool:
    """Return whether the user has written neither this key nor a new table that brings it, as `[trainer.lora]`."""
    for name, value in given.items():
        if key == name:
            return False
        if key.startswith(f"{name}.") and isinstance(value, dict):
            inner = stored.get(name)
            return isinstance(inner, dict) and _is_left_at_default(key.removeprefix(f"{name}."), value, inner)
    return True


def salt_of(run: RunFolder) -> str:
    """Return the salt for a run's digests.

    A run and its evaluations keep theirs for good. A new one gets the user's, so that the viewer can compare runs.
    """
    run = RunFolder(run.run_dir)
    for folder in [run, *map(RunFolder, sorted(run.evals.glob("*")))]:
        salt = folder.secret_digests().salt
        if salt:
            return salt
    return _users_salt()


def digest(parts: list[str], salt: str) -> str:
    """Hash the parts that were cut from a setting. It is slow, so that short passwords cannot quickly all be tried."""
    return _scrypt(json.dumps(parts), salt)


@functools.lru_cache(1000)
def _scrypt(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=8).hex()


@functools.cache
def _users_salt() -> str:
    path = cache_folder() / "salt"
    salt = secrets.token_hex(16)
    with suppress(OSError):  # Without a cache, the run has a salt of its own.
        if path.exists():
            return path.read_text()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path, private=True) as draft:
            draft.write_text(salt)
    return salt


def _could_be(stored: Any, given: Any) -> bool:
    """Return whether a stored value matches a given one. Earlier releases left out some keys and kept no digest."""
    if stored == given:
        return True
    stored_text = json.dumps(stored, default=str)
    given_text = json.dumps(given, default=str)
    pattern = ".*".join(map(re.escape, stored_text.split(HIDDEN)))
    return HIDDEN in stored_text and re.fullmatch(pattern, given_text) is not None
