"""What a run's `config.toml` leaves out, and what a resume still notices. Every key here is made up."""

import json
import random
import stat
import string

import pytest
import tomli_w
from pydantic import SecretStr
from structlog.testing import capture_logs

from longrein import Callback, LongreinError
from longrein.config.loading import load_config
from longrein.config.redaction import comparable_settings, redacted
from longrein.orchestrator.checkpoints import point_to, stored_at
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.inputs.record import inputs_of
from longrein.orchestrator.manifest import keep_config
from longrein.orchestrator.stored_config import changed_settings
from longrein.redaction.masking import masked, masked_record, masked_request
from longrein.runtime import storage
from longrein.runtime.run_folder import RunFolder, RunRecord
from longrein.types.episodes import Outcome

KEY = "q7Zp2Lx9Vb4Nc8Rt1Km6"


class Notify(Callback):
    channel: str = ""
    pin: SecretStr | None = None
    options: dict = {}


def load(*overrides, **tables):
    return load_config({"run_dir": "run", "model": "model", **tables}, overrides, RunConfig)


def agent(**settings):
    return {"harness": {"command": ["agent"], **settings}}


def notify(**settings):
    return {"callbacks": [{"kind": f"{__name__}:Notify", **settings}]}


def started(folder):
    run = RunFolder(folder)
    run.write_record(RunRecord(command="train", model="model", chat_template="", history="sent"))
    run.weights.mkdir()
    return run


def resume(run, config):
    """What is logged of changed settings."""
    with capture_logs() as logs:
        keep_config(run, config)
    return [line["event"] for line in logs if "changed" in line["event"] or "is now" in line["event"]]


@pytest.mark.parametrize(
    "tables",
    [
        agent(env={"GITHUB_PAT": f"ghp_{KEY}"}),
        agent(env={"ANYTHING": KEY}),
        agent(env={"DATABASE": f"postgres://me:{KEY}@db/main"}),
        agent(env={"HOOK": f"https://hooks.example.com/services/T0/B0/{KEY}"}),
        agent(env={"HEADERS": f"X-Team: {KEY}, X-Other: 1"}),
        agent(write={"a.json": json.dumps({"apiKey": KEY, "baseURL": "{base_url}"})}),
        agent(write={"a.yaml": f"service:\n  login: {KEY}\n"}),
        agent(write={".netrc": f"machine example.com login me password {KEY}"}),
        agent(write={"id.pem": f"-----BEGIN PRIVATE KEY-----\n{KEY}+/{KEY}==\n-----END PRIVATE KEY-----"}),
        agent(stdin=f"login {KEY}"),
        agent(install=[f"git+https://{KEY}@example.com/agent"]),
        {"harness": {"command": ["agent", "-k", KEY]}},
        {"harness": {"command": ["sh", "-c", f"curl -H 'Authorization: Bearer {KEY}' example.com"]}},
        {"harness": {"kind": "codex", "config": {"mcp_servers": {"a": {"http_headers": {"X-Id": KEY}}}}}},
        {"harness": {"kind": "codex", "args": [f"--with={KEY}"]}},
        {"engine": {"kind": "sglang", "args": ["--x", KEY], "env": {"A": KEY}}},
        {"engine": {"url": [f"http://me:{KEY}@a:1"], "weights_url": f"sftp://me:{KEY}@a/weights"}},
        {"trainer": {"env": {"A": KEY}}},
        {"policies": {"a": {"engine": {"env": {"A": KEY}}}, "b": {}}},
        {"tasks": {"source": "a.jsonl", "verifier": {"rubric": [{"command": f"check {KEY}"}]}}},
        {"tasks": {"kind": "verifiers", "env": "a", "args": {"judge": KEY}}},
        {"tasks": {"kind": "openenv", "url": f"https://example.com/env?access={KEY}", "seeds": 1}},
        {"telemetry": {"otlp": f"https://me:{KEY}@example.com"}},
        {"cluster": {"storage": f"sftp://me:{KEY}@example.com/runs"}},
        notify(channel=KEY),
        notify(pin=KEY),
        notify(options={"list": [{"a": KEY}]}),
    ],
    ids=lambda tables: str(tables).replace(KEY, "KEY")[:70],
)
def test_a_key_is_found_in_each_place_whatever_its_name(tables):
    stored = tomli_w.dumps(redacted(load(**tables)).table)
    assert KEY not in stored and "<not stored>" in stored
    assert KEY not in masked(f"It printed {next(iter(redacted(load(**tables)).removed.values()))}.")


@pytest.mark.parametrize(
    "alphabet", [string.hexdigits[:16], string.ascii_letters + string.digits + "+/", string.ascii_letters + "-_0123"]
)
@pytest.mark.parametrize("length", [24, 32, 64])
def test_random_keys_are_found_under_a_name_that_says_nothing(alphabet, length):
    draw = random.Random(length)
    keys = {f"V{number}": "".join(draw.choices(alphabet, k=length)) for number in range(50)}
    load(**agent(env=keys))
    assert [key for key in keys.values() if masked(key) != "<not stored>"] == []


@pytest.mark.parametrize(
    "tables",
    [
        agent(env={"ANYTHING": "hunter2"}),
        agent(env={"PGPASSWORD": "$hunter2"}),
        agent(env={"PGPASSWORD": "none-but-hunter2"}),
        agent(write={"a.json": '{"apiKey": "hunter2"}'}),
        {"harness": {"command": ["env", "OPENAI_API_KEY=hunter2"]}},
        {"harness": {"command": ["sh", "-c", "agent --api-key 'hunter2' --fast"]}},
        {"harness": {"command": ["agent", "--token", "hunter2"]}},
        {"telemetry": {"otlp": "https://me:hunter2@example.com"}},
        {"telemetry": {"otlp": "https://example.com/v1?key=hunter2&a=b"}},
        notify(pin="hunter2"),
    ],
    ids=str,
)
def test_a_short_password_is_left_out_of_the_stored_config(tables):
    assert "hunter2" not in str(redacted(load(**tables)).table)


def test_a_password_that_is_a_word_is_replaced_only_where_it_is_the_password():
    load(**agent(env={"PGPASSWORD": "postgres", "NODE_ENV": "production", "DB": "postgres://app:app@db"}))
    assert masked("""{'PGPASSWORD': 'postgres'} declare -x PGPASSWORD="postgres" """).count("<not stored>") == 2
    printed = "PGPASSWORD=postgres NODE_ENV=production DB=postgres://app:app@db\npostgres runs the app in production"
    assert masked(printed) == (
        "PGPASSWORD=<not stored> NODE_ENV=production DB=postgres://app:<not stored>@db\n"
        "postgres runs the app in production"
    )


ORDINARY = [
    *("1", "true", "info", "0,1,2,3,4,5,6,7", "100000", "0.95", "not-needed", "{api_key}", "$OTHER", "{files}/a.json"),
    *("/usr/local/bin:/usr/bin", "/tmp/tmpa8f3k2x1/cache", "~/.cache/pip", "./data", "src/main/java", "Europe/Berlin"),
    *("https://example.com/v1", "http://127.0.0.1:8000/v1?stream=true", "ssh://git@example.com/a"),
    *("Qwen/Qwen3-235B-A22B-Instruct-2507", "gpt-4o-mini", "claude-sonnet-4-5-20250929", "openai/policy", "qwen3:8b"),
    "git+https://example.com/agent@4b825dc642cb6eb9a060e54bf8d69288fbee4904",
]


def test_ordinary_values_are_stored_and_printed_as_they_are():
    script = "import os\nclient = OpenAI(api_key=os.environ['OPENAI_API_KEY'])\nmodel = Qwen2ForCausalLM(token=token)"
    config = load(
        harness={
            "command": ["sh", "-c", 'agent --api-key "$OPENAI_API_KEY" --key={api_key} --max-tokens 4096', *ORDINARY],
            "env": {f"V{number}": value for number, value in enumerate(ORDINARY)} | {"OPENAI_API_KEY": "not-needed"},
            "write": {"agent.py": script, "a.json": '{"apiKey": "{api_key}", "answer_key": "final_answer"}'},
        },
        tasks={"source": "a.jsonl", "include": ["4b825dc642cb6eb9a060e54bf8d69288fbee4904"]},
    )
    assert redacted(config).table == config.as_table()
    assert masked(text := " ".join([*ORDINARY, script])) == text


NAMES = {
    "TARGET": "x86_64-unknown-linux-gnu",
    "TERM": "xterm-256color",
    "RUSTUP_TOOLCHAIN": "nightly-2024-05-01",
    "API_VERSION": "2024-12-01-preview",
    "ENV_ID": "MiniGrid-DoorKey-8x8-v0",
    "LLM": "Seed-OSS-36B-Instruct",
    "SUBMIT": "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
    "DONE_TOKEN": "TASK_COMPLETE",
    "EOS_TOKEN": "<|endoftext|>",
    "CACHE_KEY": "requirements.txt",
    "SORT_KEY": "created_at",
    "MAX_TOKEN": "100000",
    "LARGEST": "9223372036854775807",
    "CFLAGS": "-O2 -march=x86-64-v3 -mavx512bf16",
    "GLOB": "**/*.mp4",
    "OPENAI_API_KEY": "your-api-key-here",
}
INSTRUCTIONS = """The secret: always run the tests first. Use a Bearer token_from_login for each call.
Mind internationalization, toBeInTheDOM and int32ToFloat64. Load Wav2Vec2Bert or resnet50v2 as float8_e4m3fn.
Give 3.14159265358979 modulo 1/1000000007, up to 0x7fffffff, in #ff00aa80, from 0123456789abcdef or
abcdefghijklmnopqrstuvwxyz. Start at 4b825dc6, and reply with {"token": "identifier"}."""


def test_names_numbers_and_prose_in_the_agents_settings_reach_the_model_as_they_are():
    load(harness={"command": ["agent", "--system", INSTRUCTIONS], "env": NAMES, "write": {"AGENTS.md": INSTRUCTIONS}})
    body = json.dumps([INSTRUCTIONS, repr(NAMES), *(f"{name}={value}" for name, value in NAMES.items())]).encode()
    assert masked_request(body) == (body, [])


def test_a_value_that_may_be_a_name_or_a_password_is_replaced_only_after_its_variable():
    load(**agent(env={"LOGIN": "humaneval2", "OTHER": "Tr0ub4dor&3"}))
    assert masked("LOGIN=humaneval2, humaneval2, Tr0ub4dor&3") == "LOGIN=<not stored>, humaneval2, <not stored>"


def test_a_password_that_no_agent_is_given_stays_in_a_prompt_that_has_it_by_chance(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    load(**notify(pin="ollama"), engine={"env": {"DB_PASSWORD": "password123"}})
    text = "Run ollama with POSTGRES_PASSWORD=postgres, and log in with password123."
    assert masked_request(body := json.dumps(text).encode()) == (body, [])
    assert masked(text).count("<not stored>") == 3


def test_a_key_of_digits_is_replaced_in_texts_and_spoils_no_number():
    load(**agent(env={"PIN": "123456"}), secrets={"hide": ["PIN"]})
    body, _ = masked_request(json.dumps({"seed": 123456, "prompt": [5, 123456], "text": 'a "123456\\'}).encode())
    assert json.loads(body) == {"seed": 123456, "prompt": [5, 123456], "text": 'a "<not stored>\\'}
    outcome = masked_record(Outcome(0.9123456, logs={"stdout": "123456"}))
    assert (outcome.reward, outcome.logs) == (0.9123456, {"stdout": "<not stored>"})


def test_a_variable_of_our_own_can_be_declared_to_be_no_key(monkeypatch):
    monkeypatch.setenv("GPG_KEY", KEY)
    load()
    assert masked(KEY) == "<not stored>"
    load(secrets={"show": ["GPG_KEY"]})
    assert masked(KEY) == KEY


def test_the_secrets_table_overrules_both_ways():
    env = {"COMMIT": KEY, "PIN": "4711"}
    stored = redacted(load(**agent(env=env), secrets={"show": ["COMMIT"], "hide": ["harness.env.PIN"]})).table
    assert stored["harness"]["env"] == {"COMMIT": KEY, "PIN": "<not stored>"}
    assert masked(f"{KEY} PIN=4711 4711") == f"{KEY} PIN=<not stored> 4711"
    with pytest.raises(LongreinError, match="names 'COMIT'"):
        load(**agent(env=env), secrets={"show": ["COMIT"]})


def test_a_resume_names_a_changed_key_and_stores_no_plain_digest(tmp_path):
    run = started(tmp_path / "run")
    resume(run, load(**agent(env={"A": "hunter2", "B": KEY})))
    assert resume(run, load(**agent(env={"A": "hunter2", "B": KEY}))) == []
    assert resume(run, load(**agent(env={"A": "hunter3", "B": KEY}))) == ["harness.env.A has changed."]
    assert resume(run, load(**agent(env={"A": "1", "B": KEY}))) == ["harness.env.A was '<not stored>', and is now '1'."]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (run.config, run.secrets)] == [0o600, 0o600]

    other = started(tmp_path / "other")
    other.secrets.write_text('{"format": 1, "salt": "another"}')
    resume(other, load(**agent(env={"B": KEY})))
    assert other.secret_digests().digests["harness.env.B"] != run.secret_digests().digests["harness.env.B"]


def test_a_config_that_an_earlier_release_stored_resumes_and_loses_its_keys(tmp_path):
    run = started(tmp_path)
    env = {"GITHUB_PAT": KEY, "GONE": KEY[::-1], "HF_TOKEN": "hf_hunter2"}
    earlier = load(**agent(env=env)).as_table()
    earlier["harness"]["env"]["HF_TOKEN"] = "<not stored>"
    run.config.write_text(tomli_w.dumps(earlier))
    del env["GONE"]
    assert resume(run, load(**agent(env=env))) == ["harness.env.GONE was '<not stored>', and is now None."]
    assert KEY not in run.config.read_text()


def test_a_resume_from_the_runs_own_config_keeps_what_is_written_there_and_stores_no_override(tmp_path):
    run = started(tmp_path)
    env = {"LANG": "en_US.UTF-8", "A": KEY}
    keep_config(run, load(**agent(env=env)))
    run.config.write_text(run.config.read_text().replace('LANG = "<not stored>"', 'LANG = "en_US.UTF-8"'))
    for _ in range(2):
        with capture_logs() as logs:
            keep_config(run, load_config(run.config, [f"harness.env.A={KEY}"], RunConfig))
        assert [line["event"] for line in logs] == [
            f"{run.config} has what could be keys in harness.env.LANG. Take them out before you share it.",
            "The run does not store what could be keys in harness.env.A.",
        ]
        assert run.settings()["harness"]["env"] == {"LANG": "en_US.UTF-8", "A": "<not stored>"}


def test_the_stored_config_never_runs_with_a_stand_in(tmp_path):
    keep_config(run := started(tmp_path), load(**agent(env={"A": KEY}), **notify(pin="hunter2")))
    with pytest.raises(LongreinError, match=r"lacks a part of callbacks\.pin, harness\.env\.A\."):
        load_config(run.config, [], RunConfig)
    with pytest.raises(LongreinError, match=r"lacks a part of callbacks\.pin"):
        load(**notify(pin="**********"))  # As pydantic writes a `SecretStr`.


def test_a_plugins_secret_reaches_other_processes_whole():
    [callback] = RunConfig.model_validate(load(**notify(pin="hunter2")).as_table()).callbacks
    assert callback.pin.get_secret_value() == "hunter2"


def test_scores_stay_comparable_after_a_new_key_but_not_after_another_change():
    def fingerprint(**env):
        return inputs_of(load(**agent(env=env)), [], []).fingerprint

    assert fingerprint(HF_TOKEN=KEY) == fingerprint(HF_TOKEN=KEY[::-1])
    assert fingerprint(STYLE="concise") == fingerprint(STYLE="concise") != fingerprint(STYLE="verbose")


@pytest.mark.parametrize(
    ("overrides", "tables"),
    [
        ([], {"harness": {"command": f"agent {KEY}"}}),
        ([], agent(env=[f"A={KEY}"])),
        ([], {"telemetry": {"otlp": f"ftp://me:{KEY}@example.com"}}),
        ([f"harness.env.A:{KEY}"], {}),
        ([f"model.env.A={KEY}"], {}),
    ],
    ids=range(5),
)
def test_an_error_in_a_config_does_not_quote_a_key(overrides, tables):
    with pytest.raises(LongreinError) as raised:
        load(*overrides, **tables)
    assert KEY not in str(raised.value) and raised.value.__cause__ is None


def test_runs_can_be_compared_without_showing_their_keys(tmp_path):
    def shown(name, key):
        keep_config(run := started(tmp_path / name), load(**agent(env={"A": key}), trainer={"betas": [0.8, 0.9]}))
        return comparable_settings(run.settings() | {"run_dir": "run"}, run.secret_digests().digests)

    first = shown("first", KEY)
    same = shown("same", KEY)
    other = shown("other", KEY[::-1])
    assert first == same and [key for key in first if first[key] != other[key]] == ["harness.env.A"]
    assert (first["trainer.betas"], first["trainer.reduction"]) == ([0.8, 0.9], "token-mean")
    earlier = {"engine": {"url": "http://me:hush@host", "env": {"PIN": 1234}}, "callbacks": [{"channel": KEY}]}
    assert [list(value) for value in comparable_settings(earlier, {}).values()] == [["hidden"]] * 3
    assert list(comparable_settings({"harness": {"login": "sesame"}}, {"harness.login": "1"})["harness.login"]) == [
        "hidden"
    ]


def test_a_checkpoint_in_storage_is_recorded_without_the_password(tmp_path, monkeypatch):
    url = f"sftp://me:{KEY}@example.com/runs/a"
    trainer = tmp_path / "1/trainer"
    point_to(trainer, url)
    assert KEY not in (trainer / "stored-at.json").read_text() and stored_at(trainer).url == url
    monkeypatch.setattr(storage, "_logins", {})  # As in a later command that was not given it.
    with pytest.raises(LongreinError, match=r"Give it in cluster\.storage"):
        stored_at(trainer).files.download(tmp_path)


def test_a_new_table_is_a_change_though_all_of_its_settings_are_defaults(tmp_path):
    keep_config(run := started(tmp_path), load())
    assert changed_settings(run, load(trainer={"lora": {}}))["trainer.lora.rank"][0] is None
