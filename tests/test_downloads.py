"""Models come from any hub that serves files, with progress, and from the cache when there is no hub."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import structlog
from huggingface_hub import constants, hf_hub_download

from longrein.models import hub
from longrein.models.files import ModelFiles
from longrein.orchestrator.trainable import fetch_trainable
from longrein.trainer.config import TrainerConfig
from longrein.types.errors import LongreinError
from tests.support.commands import longrein_here
from tests.support.models import reference_model
from tests.support.real import SMOL
from tests.support.tiny_run import write_config
from tests.trainer import families, published
from tests.trainer.ranks import slow_unless

NAME = "someone/tiny"
COMMIT = "c0ffee" * 6 + "1234"


class Mirror(BaseHTTPRequestHandler):
    """Serves one model's files, and answers everything else, listings too, with a bare 404."""

    def do_HEAD(self):
        prefix, _, rest = self.path.partition("/resolve/")
        name = rest.partition("/")[2]
        file = self.server.folder / name
        status = self.server.refusals.get(name, 200 if prefix == f"/{NAME}" and file.is_file() else 404)
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        if status == 200:
            self.send_header("etag", hashlib.sha256(body).hexdigest())
            self.send_header("x-repo-commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.fetched.append(self.path.rpartition("/")[2])
        body = self.do_HEAD()
        if self.path.endswith(".safetensors"):
            time.sleep(self.server.delay)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class MirrorServer(ThreadingHTTPServer):
    request_queue_size = 64  # The default is less than the connections that a download opens at once.


@pytest.fixture
def mirror(tiny_model, tmp_path, monkeypatch):
    with MirrorServer(("127.0.0.1", 0), Mirror) as server:
        server.folder = shutil.copytree(tiny_model, tmp_path / "served")
        server.refusals = {}
        server.fetched = []
        server.delay = 0
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def shard(folder):
    model = reference_model(folder)
    for file in folder.glob("*.safetensors"):
        file.rename(folder.parent / file.name)
    model.save_pretrained(folder, max_shard_size="150KB")
    return sorted(path.name for path in folder.glob("*.safetensors"))


def test_a_tool_use_template_comes_with_the_model_and_with_its_copies(mirror, tmp_path):
    name = "additional_chat_templates/tool_use.jinja"  # Where transformers saves it.
    (mirror.folder / name).parent.mkdir()
    (mirror.folder / name).write_text("{{ tools }}")
    ModelFiles.find(NAME, weights=False).copy_without_weights(tmp_path / "copy")
    assert (tmp_path / "copy" / name).read_text() == "{{ tools }}"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_mirror_with_no_listing_gives_the_whole_model_once(mirror, sharded):
    if sharded:
        assert len(shard(mirror.folder)) > 1
    assert not list(ModelFiles.find(NAME, weights=False).folder.glob("*.safetensors"))
    for _ in range(2):
        assert contents(ModelFiles.find(NAME, weights=True).folder) == contents(mirror.folder)
    assert sorted(mirror.fetched) == sorted(contents(mirror.folder))


def test_a_slow_download_shows_progress_and_a_cached_one_is_silent(mirror, monkeypatch):
    (mirror.folder / "model.safetensors").write_bytes(bytes(25_000_000))
    mirror.delay = 0.3
    ModelFiles.find(NAME, weights=False)
    monkeypatch.setattr(hub, "REPORT_SECONDS", 0.2)
    with structlog.testing.capture_logs() as first:
        ModelFiles.find(NAME, weights=True)
    with structlog.testing.capture_logs() as second:
        ModelFiles.find(NAME, weights=True)
    assert first[0]["event"].startswith(f"Downloading {NAME}: 10 of 25 MB (42%), at ")
    assert (first[-1]["event"], second) == (f"Downloaded 25 MB of {NAME}.", [])


@pytest.mark.parametrize("how", ["offline", "down"])
def test_with_no_hub_a_cache_that_transformers_filled_will_do(mirror, monkeypatch, how):
    for file in ("config.json", "tokenizer.json"):
        folder = hf_hub_download(NAME, file).rpartition("/")[0]
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        mirror.shutdown()
        mirror.server_close()
    assert str(ModelFiles.find(NAME, weights=False).folder) == folder
    advice = "Unset it" if how == "offline" else "cannot be reached"
    with pytest.raises(LongreinError, match=f"does not have all the weights.*{advice}"):
        ModelFiles.find(NAME, weights=True)


def test_a_file_that_fails_is_not_taken_to_be_absent(mirror):
    mirror.refusals["generation_config.json"] = 403
    with pytest.raises(LongreinError, match=r"The download of someone/tiny .* failed"):
        ModelFiles.find(NAME, weights=False)


def test_a_failed_download_leaves_no_other_under_way(mirror, monkeypatch):
    first, *others = shard(mirror.folder)
    mirror.delay = 0.3
    fetch = hub.hub.hf_hub_download

    def fetch_all_but_the_first(name, file, **options):
        if file == first and not options.get("dry_run"):
            time.sleep(0.1)
            raise OSError("No space left on device")
        return fetch(name, file, **options)

    monkeypatch.setattr(hub.hub, "hf_hub_download", fetch_all_but_the_first)
    threads = set(threading.enumerate())
    with pytest.raises(LongreinError, match="No space left"):
        ModelFiles.find(NAME, weights=True)
    assert not [thread for thread in set(threading.enumerate()) - threads if "ThreadPool" in thread.name]
    assert others and not list(ModelFiles.find(NAME, weights=False).folder.glob("*.safetensors"))


def test_a_missing_shard_is_named_and_the_rest_never_pass_for_the_model(mirror, monkeypatch):
    lost = shard(mirror.folder)[1]
    (mirror.folder / lost).unlink()
    with pytest.raises(LongreinError, match=f"does not have {lost}"):
        ModelFiles.find(NAME, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LongreinError, match="does not have all the weights"):
        ModelFiles.find(NAME, weights=True)


def test_a_wrong_name_and_an_adapter_are_told_apart(mirror):
    with pytest.raises(LongreinError, match="Check its spelling"):
        ModelFiles.find("someone/tinny", weights=False)
    with pytest.raises(LongreinError, match="nor a hub name"):
        ModelFiles.find("models/tiny/final", weights=False)
    (mirror.folder / "config.json").rename(mirror.folder / "adapter_config.json")
    with pytest.raises(LongreinError, match="is a LoRA adapter"):
        ModelFiles.find(NAME, weights=False)


@pytest.mark.real(area="loop")
def test_a_real_model_comes_by_name_into_an_empty_cache(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    files = ModelFiles.find(SMOL, weights=True)
    assert files.folder.is_relative_to(tmp_path) and files.fingerprint() == ModelFiles(smol).fingerprint()
    assert {"tokenizer.json", "tokenizer_config.json", "generation_config.json"} <= contents(files.folder).keys()


REFUSED_FAMILIES = [family for family in families.ROWS if family.fsdp == families.REFUSED]
ONE_GLOBAL_HEAD = published.GEMMA4 | {"num_global_key_value_heads": 1}
SAVED_AGAIN = {"per_layer_config": {"1": {"head_dim": 16, "num_key_value_heads": 1}}}
TWO_WAYS = {"ranks": 2, "tensor_parallel": 2}


REFUSALS = [
    *((family.write, {}, {}, f"a {family.model_type}. Use another model") for family in REFUSED_FAMILIES),
    (None, {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, {}, "model_type 'novel'"),
    (None, {"model_type": None}, {}, "model_type None"),
    (None, {"model_type": "vit"}, {}, "a vit. Use another model"),
    (None, {"hidden_size": "wide"}, {}, "not the config of a llama.*hidden_size"),
    (None, {"hidden_act": "novel"}, {}, "cannot build .* a llama"),
    (None, {"quantization_config": {"quant_method": "gptq"}}, {}, "quantised with gptq"),
    (None, {"model_type": "phi3", "pad_token_id": 0}, TWO_WAYS, "Phi3ForCausalLM cannot be split"),
    (published.gemma4, {}, {"preset": "ppo"}, "a critic .* a gemma4"),
    (published.gemma4, {"text_config": ONE_GLOBAL_HEAD}, TWO_WAYS, "num_global_key_value_heads is 1"),
    (published.gemma4, {"text_config": published.GEMMA4 | SAVED_AGAIN}, TWO_WAYS, "heads, which number 1"),
    (published.llama4, {}, {"ranks": 2, "context_parallel": 2}, "context_parallel = 1"),
]


@pytest.mark.parametrize(
    ("write", "changes", "table", "words"), [slow_unless(number < 2, *case) for number, case in enumerate(REFUSALS)]
)
def test_a_model_that_cannot_train_is_refused_by_name_before_its_weights_come(mirror, write, changes, table, words):
    if write:
        write(mirror.folder)
    config = mirror.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(LongreinError, match=words):
        fetch_trainable(NAME, TrainerConfig(**table))
    assert "config.json" in mirror.fetched and "model.safetensors" not in mirror.fetched


@pytest.mark.slow
def test_train_refuses_a_model_that_the_built_in_engine_cannot_serve_before_its_weights_come(mirror, tmp_path):
    published.llama4(mirror.folder)
    refusal = longrein_here("train", write_config(tmp_path, NAME), code=1).stderr
    assert "cannot serve a llama4_text" in refusal and "Traceback" not in refusal
    assert "config.json" in mirror.fetched and "model.safetensors" not in mirror.fetched


def test_a_model_that_can_train_is_fetched(mirror):
    assert (fetch_trainable(NAME, TrainerConfig(**TWO_WAYS)).folder / "model.safetensors").exists()
