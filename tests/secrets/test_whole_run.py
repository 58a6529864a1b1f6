"""A made-up key in each place and form, a whole training run, and a search of all that it leaves and shows."""

import json
import random
import sqlite3
import stat
import string
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import tomli_w
import zstandard

from longrein.engines.clients.base import engine_session
from longrein.engines.config import Engine
from longrein.engines.sidecar import hosting
from longrein.engines.sidecar_client import SidecarClient
from longrein.models.files import ModelFiles
from longrein.runtime.http import listen, url_of
from longrein.tokenizer_alignment.chat_model import ChatModel
from tests.support.collector import collector
from tests.support.commands import in_background, longrein, read_lines

AGENT = """import json, os, pathlib, sys, urllib.request
def ask(messages):
    body = json.dumps({"messages": messages, "max_tokens": 4}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
    request.add_header("x-api-key", os.environ["OPENAI_API_KEY"])
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
files = [path.read_text() for path in pathlib.Path(__file__).parent.iterdir() if path.name != "agent.py"]
for text in (repr(dict(os.environ)), "\\n".join([*files, sys.stdin.read()])):
    print(text, flush=True)
    print(text, file=sys.stderr)
    first = [{"role": "user", "content": "Look around."}]
    ask([*first, ask(first), {"role": "user", "content": text}])
"""
PLUGINS = """import os, random
from pydantic import SecretStr
import longrein
from longrein.engines.config import BuiltinEngine

class Talkative(BuiltinEngine):
    def launch(self, *arguments):
        command, env = super().launch(*arguments)
        return ["sh", "-c", 'env; exec "$@"', "sh", *command], env

class Notify(longrein.Callback):
    hook: str
    pin: SecretStr
    def on_step(self, training):
        with longrein.span("notify", hook=self.hook, pin=self.pin.get_secret_value()):
            print("Calling", self.hook, self.pin.get_secret_value())

failed = []
def score(attempt):
    report = f"{attempt.harness.stdout} {os.environ['JUDGE_API_KEY']} {os.environ['LONGREIN_ADMIN_KEY']}"
    with longrein.span("judge", saw=report[-300:]):
        if not failed:
            failed.append(True)
            raise longrein.Fault(f"The judge refused {report}")
    arrived = all(key in attempt.harness.stdout for key in os.environ["EXPECTED"][::-1].split())
    return longrein.Score(random.random(), {"arrived": float(arrived)}, report, artifacts={"report": report})
"""
FOR_THE_AGENT = ["pat", "unnamed", "password", "url", "header", "json", "yaml", "netrc", "stdin", "copied", "override"]
OTHERS = ["engine", "trainer", "otlp", "hook", "pin", "judge", "admin"]


def stored_bytes(path):
    """With what SQLite and Parquet hold in compressed form."""
    yield path.read_bytes()
    if path.suffix == ".parquet":
        yield str(pq.read_table(path).to_pylist()).encode()
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database:
            for [table] in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                for cell in (cell for row in database.execute(f"SELECT * FROM {table}") for cell in row):
                    if isinstance(cell, bytes) and cell.startswith(zstandard.FRAME_HEADER):
                        yield zstandard.decompress(cell)


def command_lines(process):
    with suppress(psutil.Error):
        return [" ".join(child.cmdline()) for child in psutil.Process(process.pid).children(recursive=True)]
    return []


@pytest.mark.slow
def test_no_key_is_stored_exported_traced_printed_or_on_a_command_line(tiny_model, tmp_path):
    draw = random.Random(0)
    run = tmp_path / "run"
    keys = {name: "".join(draw.choices(string.ascii_letters + string.digits, k=24)) for name in FOR_THE_AGENT + OTHERS}
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "plugins.py").write_text(PLUGINS)
    (tmp_path / "copied.toml").write_text(f'api_key = "{keys["copied"]}"')
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Go."}\n')
    harness = {
        "command": ["{python}", "{files}/agent.py"],
        "files": ["agent.py", "copied.toml"],
        "stdin": f"log in with {keys['stdin']}",
        "env": {
            "GITHUB_PAT": f"ghp_{keys['pat']}",
            "THING": keys["unnamed"],
            "DB_PASS": f"é&{keys['password']}/+",
            "DATABASE": f"postgres://me:{keys['url']}@db/main",
            "EXTRA": f"X-Team: {keys['header']}",
            "ORDINARY": "Qwen/Qwen3-8B",
        },
        "write": {
            "a.json": json.dumps({"apiKey": keys["json"]}),
            "a.yaml": f"login: {keys['yaml']}",
            ".netrc": f"machine db password {keys['netrc']}",
        },
    }
    env = {"JUDGE_API_KEY": keys["judge"], "LONGREIN_ADMIN_KEY": keys["admin"], "CUDA_VISIBLE_DEVICES": ""}
    env["EXPECTED"] = " ".join(keys[name] for name in FOR_THE_AGENT)[::-1]
    with collector() as traces:
        config = {
            "run_dir": str(run),
            "model": str(tiny_model),
            "steps": 1,
            "tasks": {"source": "tasks.jsonl", "verifier": {"function": "plugins.py:score", "in_place": True}},
            "harness": harness,
            "sandbox": {"kind": "bubblewrap"},
            "engine": {"kind": "plugins.py:Talkative", "env": {"THING": keys["engine"]}},
            "trainer": {"env": {"THING": keys["trainer"]}},
            "rollout": {"groups_per_step": 1, "group_size": 2},
            "telemetry": {"otlp": traces.url.replace("//", f"//me:{keys['otlp']}@")},
            "callbacks": [{"kind": "plugins.py:Notify", "hook": f"https://db/{keys['hook']}", "pin": keys["pin"]}],
        }
        (tmp_path / "run.toml").write_text(tomli_w.dumps(config))
        arguments = ["train", tmp_path / "run.toml", f"harness.env.MORE={keys['override']}"]
        seen = set()
        with in_background(*arguments, log=tmp_path / "printed", env=env) as training:
            while training.process.poll() is None:
                if children := command_lines(training.process):
                    seen.update([*children, Path(f"/proc/{training.process.pid}/cmdline").read_text()])
                with suppress(subprocess.TimeoutExpired):
                    training.process.wait(0.05)
    printed = (tmp_path / "printed").read_text()
    assert training.process.returncode == 0, printed
    for kind in ("jsonl", "parquet", "sft"):
        longrein("export", run, "--format", kind)
    assert json.loads(longrein("audit", run, "--json").stdout)["passed"]

    episodes = read_lines(run / "exports/episodes.jsonl")
    vocabulary = ChatModel.load(ModelFiles(tiny_model)).vocabulary
    places = {
        **{str(path): b"".join(stored_bytes(path)).decode("latin-1") for path in run.rglob("*") if path.is_file()},
        "tokens": "".join(vocabulary.decode(seq["token_ids"]) for one in episodes for seq in one["sequences"]),
        "spans": str(traces.spans),
        "printed": printed,
        "command lines": str(seen),
    }
    wanted = keys | {"an episode's key": "lr-episode-", "the engine's key": "lr-engine-"}
    assert [(name, place) for name, key in wanted.items() for place, text in places.items() if key in text] == []

    # The agent did get every key, and each place did get the text that held them.
    assert read_lines(run / "metrics.jsonl")[-1]["train/verifier/arrived"] == 1
    assert "'THING': '<not stored>'" in places["tokens"] and "'ORDINARY': 'Qwen/Qwen3-8B'" in places["tokens"]
    assert "LONGREIN_ENGINE_KEY=<not stored>" in places[str(run / "logs/engine.log")]
    assert "'THING': '<not stored>'" in places[str(run / "trajectories/gateway-0.sqlite")]
    assert any("The judge refused" in (episode["fault"] or "") for episode in episodes)
    assert "'pin': '<not stored>'" in places["spans"] and "Calling https://db/<not stored> <not stored>" in printed
    assert all(word in places["command lines"] for word in ("bwrap", "longrein.engines.builtin", "harness.env.MORE=*"))
    private = ["config.toml", "secrets.json", "inputs.json", "timeline.jsonl", "logs/*", "trajectories/*", "exports/*"]
    assert {stat.S_IMODE(path.stat().st_mode) for pattern in private for path in run.glob(pattern)} == {0o600}


@pytest.mark.real(area="loop")
async def test_sglang_off_127_0_0_1_needs_a_key_that_is_in_no_command_line_or_log(
    tiny_model, tmp_path, sglang_env, offline
):
    offline()
    key = "lr-engine-" + "k7Q2" * 8
    program = f"{sglang_env['PATH'].partition(':')[0]}/sglang"
    config = Engine.model_validate({"kind": "sglang", "program": program, "env": sglang_env})
    with listen("127.0.0.2", 0) as listener:
        places = {"scratch": tmp_path / "scratch", "log": tmp_path / "log"}
        async with hosting(config, ModelFiles(tiny_model), listener, key=key, **places), engine_session() as session:
            engine = await SidecarClient(session, url_of(listener), key).engine()
            assert await engine.call("GET", "/model_info")
            async with session.get(f"{engine.url}/model_info") as keyless:
                assert keyless.status == 401
            running = str(command_lines(psutil.Process()))
    assert "--model-path" in running and key not in running
    assert key not in (tmp_path / "log").read_text()
