"""A run keeps its work through damage, a move and a refused command."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import safetensors.torch
from filelock import FileLock

from longrein.runtime.http import listen
from tests.support.commands import REPOSITORY, longrein_here, read_lines
from tests.support.folders import change_a_byte, contents, cut_short
from tests.support.tinker_server import same

STORED = REPOSITORY / "tests/stored/format-2"
SFT = """
run_dir = "runs/sft"
model = "model"
steps = 4
batch_size = 3
data = [{source = "a/rows.jsonl"}, {source = "b/rows.jsonl", weight = 2}]
eval.data.source = "held-out.jsonl"
trainer = {learning_rate = 1e-2, checkpoint_every = 2, env.CUDA_VISIBLE_DEVICES = ""}
"""


def command(*arguments):
    return longrein_here(*arguments).stdout


def refusal(*arguments):
    return longrein_here(*arguments, code=1).stderr.partition("Error: ")[2].strip()


def write_project(folder):
    shutil.copytree(STORED / "model", folder / "model")
    for name in ("a/rows.jsonl", "b/rows.jsonl", "held-out.jsonl"):
        (folder / name).parent.mkdir(exist_ok=True)
        rows = [{"prompt": f"{name} {number}", "completion": "hello"} for number in range(20)]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "sft.toml").write_text(SFT)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with chdir(project := write_project(tmp_path_factory.mktemp("original"))):
        command("sft", "sft.toml")
    return project


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    """The fine-tuning run in a copy of its project, which is the current folder."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    return Path("runs/sft").resolve()


@pytest.mark.parametrize("damage", [change_a_byte, cut_short, Path.unlink])
@pytest.mark.parametrize("name", ["state.json", "trainer/learner.json", "trainer/policy/*.safetensors"])
def test_a_resume_names_the_damaged_file_of_a_checkpoint(run, name, damage):
    [file] = (run / "checkpoints/000004").glob(name)
    damage(file)
    before = contents(run)
    words = refusal("sft", "sft.toml", "steps=5")
    assert str(file) in words and "Move that checkpoint away" in words
    assert contents(run) == before


@pytest.mark.parametrize("name", ["run.json", "inputs.json", "weights/policy/000002.json"])
def test_a_changed_record_is_named(run, name):
    (run / name).write_text(re.sub(r'("(history|step|count)": "?)', r"\g<1>1", (run / name).read_text(), count=1))
    words = refusal("sft", "sft.toml", "steps=5") if "inputs" in name else refusal("export", run, "--format=model")
    assert str(run / name) in words and "record_checksum" in words


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text.replace('"step": 2,', '"step": 2'), "Line 3 of"),
        (lambda text: text.replace('"train/updates": 1', '"train/updates": 7', 1), "the line of step 1"),
        (lambda text: text[:-20], "the line of step 4"),
        (lambda text: text.splitlines(keepends=True)[0], "the line of step 1"),
        (lambda text: "", "the line of step 0"),
    ],
)
def test_damaged_metrics_are_named_by_each_command_that_reads_them(run, damage, words):
    metrics = run / "metrics.jsonl"
    metrics.write_text(damage(metrics.read_text()))
    before = contents(run)
    for arguments in (("status", run), ("explain", run), ("export", run, "--format=model", "--step=best")):
        assert words in (printed := refusal(*arguments)) and str(metrics) in printed and "metrics.checksums" in printed
    assert words in refusal("sft", "sft.toml", "steps=5")
    assert contents(run) == before


def test_without_its_metrics_a_run_still_has_its_last_step_but_no_best(run):
    (run / "metrics.checksums").unlink()
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().splitlines(keepends=True)[0])
    assert "no line for step 1" in refusal("export", run, "--format=model", "--step=best")
    assert "Wrote step 4" in command("export", run, "--format=model")


def weights_in(folder):
    [file] = folder.glob("*.safetensors")
    return safetensors.torch.load_file(file)


def test_the_model_is_exported_from_a_checkpoint_when_a_delta_is_damaged(run):
    cut_short(run / "weights/policy/000001.delta")
    command("export", run, "--format=model")
    assert same(weights_in(run / "exports/model-4"), weights_in(run / "model"))
    assert [path.name for path in (run / "exports").iterdir()] == ["model-4"]


@pytest.mark.real(area="megatron")
@pytest.mark.parametrize("settings", [["trainer.backend=megatron"], ["trainer.lora.rank=4"]], ids=["megatron", "lora"])
def test_a_checkpoint_of_two_ranks_is_checked_and_exported(tiny_model, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(write_project(tmp_path))
    training = ["sft", "sft.toml", f"model={tiny_model}", "trainer.ranks=2", *settings]
    run = tmp_path / "runs/sft"
    command(*training)
    change_a_byte(run / "weights/policy/000000.safetensors")
    kind = "adapter" if (run / "adapter").exists() else "model"
    command("export", run, f"--format={kind}")
    assert same(weights_in(run / f"exports/{kind}-4"), weights_in(run / kind))
    shards = sorted((run / "checkpoints/000004/trainer/policy").iterdir(), reverse=True)
    assert len(shards) == 2
    for shard in shards:
        change_a_byte(shard)
        assert str(shard) in refusal(*training, "steps=5")


@pytest.mark.parametrize("damage", [change_a_byte, cut_short, Path.unlink])
@pytest.mark.parametrize("name", ["000000.safetensors", "000001.delta"])
def test_a_step_that_no_checkpoint_gives_is_refused_with_the_file_and_the_other_steps(tmp_path, name, damage):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    damage(file := run / "weights/policy" / name)
    words = refusal("export", run, "--format=model", "--step=1")
    assert str(file) in words and words.endswith("export a step that has a checkpoint: 2.")


def test_a_copied_project_goes_on_where_it_was_and_leaves_the_original_alone(original, run):
    before = contents(original)
    with chdir(original):
        printed = longrein_here("sft", run / "config.toml", "steps=6").stderr
    assert f"goes on in {run}" in printed and "Resuming from step 4" in printed
    assert "warning" not in printed and re.findall(r"(\S+) was .* and is now", printed) == ["steps"]
    assert contents(original) == before and str(original) not in (run / "config.toml").read_text()
    drawn = json.loads((run / "checkpoints/000006/state.json").read_text())["position"]["sampler"]["drawn"]
    assert {json.loads(name)["source"]: count for name, count in drawn.items()} == {
        str(Path("a/rows.jsonl").resolve()): 6,
        str(Path("b/rows.jsonl").resolve()): 12,
    }
    assert len({line["eval/fingerprint"] for line in read_lines(run / "metrics.jsonl") if "eval/loss" in line}) == 1


def test_a_project_that_moves_without_its_run_folder_is_the_same_run(run, tmp_path, monkeypatch):
    command("sft", "sft.toml")
    run = run.rename(tmp_path / "elsewhere")
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    command("sft", "sft.toml", f"run_dir={run}")
    assert json.loads((run / "run.json").read_text())["model"] == str(tmp_path / "moved/model")


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    """Runs of each command, in a project that has been copied. `replay` and `serve` get an old one's folder."""
    folder = shutil.copytree(STORED, tmp_path / "project", ignore=shutil.ignore_patterns("answers"))
    for name in ("run", "team", "run/evals/002"):
        (folder / name / ".lock").touch()
    shutil.copytree(original, folder / "sft")
    shutil.copytree(folder / "model", folder / "other-model")
    (folder / "replay.toml").write_text('run_dir = "run"\nsource = "team"\npolicy = "lead"')
    (folder / "template.jinja").write_text("{{ '' }}" + (folder / "model/chat_template.jinja").read_text())
    (folder / "notes").mkdir()
    (folder / "notes/config.toml").write_text("mine")
    monkeypatch.chdir(folder)
    return folder


REFUSED = [
    ("train run/config.toml steps=1", "has taken 2 steps"),
    ("train run/config.toml steps=3 seed=1", "its seed"),
    ("train run/config.toml steps=3 model=other-model", "its model"),
    ("train run/config.toml steps=3 chat_template=template.jinja", "/run/tokenizer/chat_template.jinja to go on"),
    ("train run/config.toml steps=3 history=sampled", "its history"),
    ("train run/config.toml steps=3 trainer.lora.rank=4", "its trainer.lora"),
    ("train run/config.toml steps=3 telemetry.port=TAKEN", "is in use"),
    ("train run/config.toml steps=3 gateway.port=TAKEN", "is in use"),
    ("train run/config.toml steps=3 stpes=3", "unknown key"),
    ("train run/config.toml run_dir=notes", "would overwrite"),
    ("train run/config.toml run_dir=team", "its model"),
    ("train team/config.toml steps=1", "has taken 2 steps"),
    ("train team/config.toml steps=3 policies.second.model=other-model", "its policies.second.model"),
    ("eval run/evals/002/config.toml telemetry.port=TAKEN", "is in use"),
    ("sft sft/runs/sft/config.toml steps=3", "has taken 4 steps"),
    ("sft sft/runs/sft/config.toml steps=5 seed=1", "its seed"),
    ("sft sft/runs/sft/config.toml steps=5 telemetry.port=TAKEN", "is in use"),
    ("sft sft/sft.toml run_dir=run", "its command"),
    ("reward sft/runs/sft/config.toml", "chosen"),
    ("replay replay.toml", "its command"),
    ("serve --model model --port 0 --run-dir run", "its command"),
    ("tinker --model model --port 0 --run-dir run", "its command"),
    ("export run --format adapter", "has no adapter"),
    ("export run --format model --step 9", "names no weights"),
    ("export run --format model -o run/model", "exists already"),
    ("stop run", "No run is live"),
]


@pytest.mark.parametrize(("typed", "words"), REFUSED, ids=[typed for typed, _ in REFUSED])
def test_a_refused_command_changes_no_file(project, typed, words):
    before = contents(project)
    with listen("127.0.0.1", 0) as taken:
        assert words in refusal(*typed.replace("TAKEN", str(taken.getsockname()[1])).split())
    assert contents(project) == before


def test_a_command_that_finds_the_folder_in_use_changes_no_file(project):
    with FileLock(project / "run/.lock"):
        before = contents(project)
        assert "Another command is using" in refusal("train", "run/config.toml", "steps=3")
        assert contents(project) == before


def test_a_command_that_the_trainer_refuses_changes_only_the_logs(run):
    shutil.rmtree(run / "checkpoints")  # So a resume would roll every step back.
    weights = safetensors.torch.load_file("model/model.safetensors")
    safetensors.torch.save_file({name: each * 2 for name, each in weights.items()}, "model/model.safetensors")
    before = contents(run, leave_out=["logs"])
    assert "not this run's version 0" in refusal("sft", "sft.toml", "steps=5")
    assert contents(run, leave_out=["logs"]) == before
