"""Downloading a model from the Hugging Face hub, or from the mirror that HF_ENDPOINT names.

Files are asked for by name, as transformers does, because many mirrors cannot list a repository.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import httpx2
import huggingface_hub as hub
import structlog
from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    XetDownloadError,
)

from longrein.types.errors import LongreinError

REPORT_SECONDS = 5
_CONFIGS = ("config.json", "adapter_config.json")
_SMALL_FILES = (
    *_CONFIGS,
    *("generation_config.json", "hf_quant_config.json", "quantize_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
)
"""What transformers and the engines read of a model, besides its weights. No model has them all."""
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_THREADS = 8
_FAILURES = (OSError, ValueError, RuntimeError, httpx2.HTTPError, XetDownloadError)


def download(name: str, *, weights: bool, report: Callable[[str], object] | None = None) -> Path:
    """Bring a model into the hub's cache, and return its folder there. With no hub in reach, the cache must have it.

    Lines about the progress go to `report`, or else to the log.
    """
    report = report or structlog.get_logger("longrein").info
    try:
        commit = _newest_commit(name, report)
    except _FAILURES as error:
        return _from_cache(name, weights, error)

    repository = _Repository(name, commit, report)
    try:
        paths = repository.fetch(list(_SMALL_FILES))
        folder = next(iter(paths.values())).parent
        if weights and not repository.fetch([_WEIGHTS]) and repository.fetch([_INDEX]):
            repository.fetch(_shards(folder))
    except _FAILURES as error:
        raise LongreinError(
            f"The download of {name} from {constants.ENDPOINT} failed ({_first_line(error)}). Run the same command "
            "again, which keeps the files that are whole."
        ) from error
    missing = _missing_shard(folder) if weights else None
    if missing:
        raise LongreinError(f"{constants.ENDPOINT} does not have {missing}, which {name}'s index of weights lists.")
    return folder


def _newest_commit(name: str, report: Callable[[str], object]) -> str:
    for file in _CONFIGS:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file))  # A download would hide a failure behind the cache.
        except HfHubHTTPError as error:
            if file == _CONFIGS[-1] or not _is_absent(error):
                raise
        else:
            break
    return Path(hub.hf_hub_download(name, file, tqdm_class=_Progress(name, 0, report).bar_class())).parent.name


def _from_cache(name: str, weights: bool, cause: Exception) -> Path:
    if isinstance(cause, HFValidationError):
        raise LongreinError(f"The model {name!r} is neither a folder here nor a hub name such as Qwen/Qwen3-8B.")
    config = hub.try_to_load_from_cache(name, _CONFIGS[0])
    if not isinstance(config, str):
        raise LongreinError(f"The model {name!r} is neither a folder here nor in the cache. {_why(cause)}") from cause
    folder = Path(config).parent
    has_weights = (folder / _WEIGHTS).exists() or ((folder / _INDEX).exists() and not _missing_shard(folder))
    if weights and not has_weights:
        raise LongreinError(f"The cache does not have all the weights of {name}. {_why(cause)}") from cause
    return folder


def _why(error: Exception) -> str:
    """Say why the hub did not give a model, and what to do about it."""
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE forbids a download. Unset it."
    if isinstance(error, GatedRepoError):
        return "It is gated. Ask for access on its page, and run `hf auth login`."
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 404):
        return f"{constants.ENDPOINT} has no such model. Check its spelling. A private one needs `hf auth login`."
    return f"{constants.ENDPOINT} cannot be reached ({_first_line(error)}). Check the network, and HF_ENDPOINT."


def _shards(folder: Path) -> list[str]:
    return sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))


def _missing_shard(folder: Path) -> str | None:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return None
    return next((shard for shard in _shards(folder) if not (folder / shard).exists()), None)


def _is_absent(error: BaseException | None) -> bool:
    """Return whether the answer was 404. A mirror's may lack the header that marks a missing file for the client."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error is not None and error.response.status_code == 404


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class _Repository:
    """One commit of a model, so that its files belong together even if it is changed during the download."""

    def __init__(self, name: str, commit: str, report: Callable[[str], object]) -> None:
        self._report = report
        self._name = name
        self._commit = commit

    def fetch(self, files: list[str]) -> dict[str, Path]:
        """Download those of the files that the model has and the cache lacks. Returns where each that it has is."""
        with ThreadPoolExecutor(_THREADS) as pool:
            sizes = dict(zip(files, pool.map(self._bytes_to_fetch, files), strict=True))
            present = [file for file in files if sizes[file] is not None]
            progress = _Progress(self._name, sum(filter(None, sizes.values())), self._report)

            def fetch_one(file: str) -> Path:
                bar = progress.bar_class()
                return Path(hub.hf_hub_download(self._name, file, revision=self._commit, tqdm_class=bar))

            try:
                paths = dict(zip(present, pool.map(fetch_one, present), strict=True))
            finally:
                progress.cancel()  # After a failure, the other files' threads must end before anything is tried again.
        progress.finish()
        return paths

    def _bytes_to_fetch(self, file: str) -> int | None:
        """Return the bytes to fetch: 0 for a file in the cache, and None for one that the model does not have."""
        cached = hub.try_to_load_from_cache(self._name, file, revision=self._commit)
        if cached is not None:  # The cache remembers absent files too.
            return 0 if isinstance(cached, str) else None
        try:
            plan = hub.hf_hub_download(self._name, file, revision=self._commit, dry_run=True)
        except (EntryNotFoundError, HfHubHTTPError) as error:
            if _is_absent(error):
                return None
            raise
        return (plan.file_size or 0) if plan.will_download else 0


class _Progress:
    """Logs how far a slow download is. Lines suit a log file and a live display, which the hub's own bars tear."""

    def __init__(self, name: str, total: int, report: Callable[[str], object]) -> None:
        self._log = report
        self._name = name
        self._total = total
        self._done = 0
        self._started = self._reported = time.monotonic()
        self._lock = threading.Lock()
        self._is_cancelled = False

    def bar_class(self) -> Any:
        """Return what the hub's client takes in place of tqdm."""
        advance = self._advance

        class Bar:
            def __init__(self, initial: int = 0, **_: Any) -> None:
                advance(initial)

            def __enter__(self) -> Self:
                return self

            def update(self, count: int) -> None:
                advance(count)

            def _ignore(self, *_: Any, **__: Any) -> None:
                pass

            # With `update_transfer`, a Xet download makes no second bar that would count its bytes again.
            __exit__ = close = update_transfer = set_postfix_str = set_transfer_postfix_str = _ignore

        return Bar

    def cancel(self) -> None:
        """End each download that is still under way, when it next reports."""
        self._is_cancelled = True

    def finish(self) -> None:
        if self._reported > self._started:
            self._log(f"Downloaded {self._total / 1e6:,.0f} MB of {self._name}.")

    def _advance(self, count: int) -> None:
        if self._is_cancelled:
            raise CancelledError
        with self._lock:
            self._done += count
            now = time.monotonic()
            # The longer a download takes, the rarer its lines.
            pause = min(max(REPORT_SECONDS, (now - self._started) / 10), 12 * REPORT_SECONDS)
            if count and self._total and now - self._reported >= pause:
                self._reported = now
                rate = self._done / 1e6 / (now - self._started)
                amount = f"{self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB"
                self._log(f"Downloading {self._name}: {amount} ({self._done / self._total:.0%}), at {rate:,.1f} MB/s.")
