import json
import subprocess
import sys
import urllib.request

import openai
import pytest
import torch
from uv import find_uv_bin

from tests.support.commands import REPOSITORY, in_background, longrein_here
from tests.support.gateway import assistant, user
from tests.support.models import reference_logprobs, reference_model


def assert_a_streamed_conversation_is_one_exact_sequence(url, run_dir, model_folder):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="any")
    messages = []
    episodes = set()
    sampled = 0
    for question in ("Name a horse.", "Name another.", "Which is faster?"):
        messages.append(user(question))
        options = {"max_tokens": 12, "stream": True, "stream_options": {"include_usage": True}}
        stream = client.chat.completions.create(model="policy", messages=messages, **options)
        *chunks, last = stream
        messages.append(assistant("".join(chunk.choices[0].delta.content or "" for chunk in chunks)))
        episodes.add(stream.response.headers["x-longrein-episode"])
        sampled += last.usage.completion_tokens
    [episode] = episodes
    key = (run_dir / "admin.key").read_text().strip()
    request = urllib.request.Request(f"{url}/episodes/{episode}", headers={"authorization": f"Bearer {key}"})
    [sequence] = json.load(urllib.request.urlopen(request))["sequences"]
    expected = reference_logprobs(reference_model(model_folder), sequence["token_ids"], 1)
    mask = torch.tensor(sequence["loss_mask"][1:], dtype=torch.bool)
    assert mask.sum() == sampled
    assert (expected - torch.tensor(sequence["logprobs"][1:]))[mask].abs().max() < 1e-3


def test_the_openai_client_streams_one_exact_sequence(tiny_model, tmp_path):
    arguments = ["--model", tiny_model, "--port", 0, "--run-dir", tmp_path / "run"]
    with in_background("serve", *arguments, log=tmp_path / "log", env={"CUDA_VISIBLE_DEVICES": ""}) as gateway:
        url = gateway.wait_for(r"(http://\S+)/v1")[1]
        assert_a_streamed_conversation_is_one_exact_sequence(url, tmp_path / "run", tiny_model)
        assert "Another command is using" in longrein_here("serve", *arguments, code=1).stderr
        gateway.process.kill()
    report = json.loads(longrein_here("audit", tmp_path / "run", "--json").stdout)
    assert report["rescored_turns"] == 3  # Every delivered turn has outlived the kill.


@pytest.mark.real(area="loop")
def test_the_base_install_serves_sglang_with_no_torch_and_no_weights(smol, sglang_env, offline, tmp_path):
    base = tmp_path / "venv"
    bare = tmp_path / "bare"
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, base], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "--quiet", "--python", base, REPOSITORY], check=True)
    assert subprocess.run([base / "bin/python", "-c", "import torch"], capture_output=True).returncode == 1
    bare.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (bare / name).write_bytes((smol / name).read_bytes())
    offline()
    # Started as a user would have it: no admin key, and cumulative streaming.
    launch = ["serve", "--model-path", smol, "--port", 30000]
    with in_background(*launch, program="sglang", log=tmp_path / "sglang.log", env=sglang_env) as sglang:
        sglang.wait_for("fired up")
        arguments = ["--model", bare, "--sglang", "http://127.0.0.1:30000", "--run-dir", tmp_path / "run"]
        with in_background("serve", *arguments, program=base / "bin/longrein", log=tmp_path / "log") as gateway:
            url = gateway.wait_for(r"(http://\S+)/v1")[1]
            assert_a_streamed_conversation_is_one_exact_sequence(url, tmp_path / "run", smol)
            assert "--incremental-streaming-output" in gateway.log.read_text()
