"""Runs that earlier code wrote, which every later release must open. Add a folder for each new format, and change none.

Each holds two steps of a random model of 3,000 parameters. `/stored` is the folder in which it was trained,
and `%3A` in a folder's name is a colon, which git cannot check out on Windows. Logs and admin keys are left out,
and the paths of libraries are shortened.

format-1/run        one policy, with its episodes in format 1
format-2/           written by commit 0ec2752, with its episodes in format 2
    run             one policy, with held-out tasks and a verifier that gives metrics
    run/evals/001   `longrein eval` of the trained model
    run/evals/002   `longrein eval` in which the verifier failed on one of the two tasks
    team            the policies `lead`, which trains its own weights, and `second`, an adapter
    tinker          a state and a sampler that a client saved, and an episode of that sampler
    answers         what that commit gave: each run's export, and the logprobs of the Tinker checkpoint
format-3/run        as format-2/run, with checksums and its episodes in format 3. It was trained in `/tmp/stored`
megatron-format-1/  models and Megatron checkpoints that commit 0ec2752 wrote, which `trainer/test_megatron.py` loads
"""

import json
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import tinker

from tests.support.commands import in_background, longrein_here, read_lines
from tests.support.fake_parts import engines_in_process
from tests.support.tinker_server import datum, same, tinker_server

HERE = Path(__file__).parent
ANSWERS = HERE / "format-2/answers"
TURNS = {
    "format-1/run": 12,
    "format-2/run": 20,
    "format-2/run/evals/001": 8,
    "format-2/run/evals/002": 4,
    "format-2/team": 20,
    "format-2/tinker": 1,
    "format-3/run": 20,
}
TRAINED = ["format-1/run", "format-2/run", "format-2/team", "format-3/run"]


@pytest.fixture
def stored(tmp_path):
    """A copy of every stored folder, as if its project had been moved."""
    for original in HERE.glob("format-*"):
        folder = shutil.copytree(original, tmp_path / original.name, symlinks=True)
        for path in folder.glob("tinker/run.json"):  # A server's folder did not say where it was.
            path.write_text(path.read_text().replace('"/stored/', f'"{folder}/'))
        for path in list(folder.rglob("*%3A*")):
            path.rename(path.with_name(urllib.parse.unquote(path.name)))
    return tmp_path


def report(*arguments):
    """Run a command with `--json` in this process, so that torch is imported only once."""
    return json.loads(longrein_here(*arguments, "--json").stdout)


def exported_episodes(run):
    return read_lines(Path(report("export", run)["path"]))


def episodes_when_stored(name):
    return read_lines(ANSWERS / f"{name.removeprefix('format-2/').replace('/', '-')}.jsonl")


def assert_still_has(episodes, earlier_episodes):
    """An export may have gained episodes and fields, but has lost and changed none."""
    by_id = {episode["id"]: episode for episode in episodes}
    for earlier in earlier_episodes:
        fields = earlier.keys() - {"format"}
        assert {field: by_id[earlier["id"]][field] for field in fields} == {field: earlier[field] for field in fields}


def audited_turns(run):
    """Audit the run, which must pass, and count the turns that were re-scored."""
    audit = report("audit", run)
    assert audit["passed"]
    verdicts = audit["policies"].values() if "policies" in audit else [audit]
    return sum(verdict["rescored_turns"] for verdict in verdicts)


@pytest.mark.parametrize("name", TURNS)
def test_every_turn_is_exported_and_passes_the_audit(stored, name):
    episodes = exported_episodes(stored / name)
    assert sum(len(episode["turns"]) for episode in episodes) == TURNS[name]
    assert audited_turns(stored / name) == TURNS[name]


@pytest.mark.parametrize("name", [name for name in TURNS if name.startswith("format-2")])
def test_exports_hold_what_they_held_when_the_run_was_stored(stored, name):
    earlier = episodes_when_stored(name)
    assert_still_has(exported_episodes(stored / name), earlier)

    rows = pq.read_table(report("export", stored / name, "--format=parquet")["path"]).to_pylist()
    sequences = [sequence for episode in earlier for sequence in episode["sequences"]]
    assert [row["token_ids"] for row in rows] == [sequence["token_ids"] for sequence in sequences]

    chats = read_lines(Path(report("export", stored / name, "--format=sft")["path"]))
    assert {chat["episode"] for chat in chats} == {episode["id"] for episode in earlier if not episode["evaluation"]}


@pytest.mark.parametrize(
    ("name", "options", "written_by_the_run"),
    [
        ("run", ["--format=model"], "model/model.safetensors"),
        ("team", ["--format=model", "--policy=lead"], "policies/lead/model/model.safetensors"),
        ("team", ["--format=adapter", "--policy=second"], "policies/second/adapter/adapter_model.safetensors"),
    ],
)
def test_the_deltas_still_give_the_trained_weights(stored, name, options, written_by_the_run):
    run = stored / "format-2" / name
    exported = Path(report("export", run, *options)["path"]) / Path(written_by_the_run).name
    assert same(safetensors.torch.load_file(exported), safetensors.torch.load_file(run / written_by_the_run))


@pytest.mark.slow
def test_weights_with_a_damaged_delta_are_exported_from_their_checkpoint(stored):
    run = stored / "format-2/run"
    (run / "weights/policy/000001.delta").write_bytes(b"damaged")
    exported = Path(report("export", run, "--format=model")["path"]) / "model.safetensors"
    assert same(safetensors.torch.load_file(exported), safetensors.torch.load_file(run / "model/model.safetensors"))


@pytest.mark.parametrize("name", TRAINED)
def test_status_and_explain_read_a_trained_run(stored, name):
    status = report("status", stored / name)
    assert (status["state"], status["saved_step"]) == ("finished", 2)
    assert status["latest"].items() >= read_lines(stored / name / "metrics.jsonl")[-1].items()
    assert report("explain", stored / name)["last_step"] == 2


def test_the_viewer_shows_every_run_and_episode(stored):
    with in_background("view", *stored.glob("format-*"), "--port", 0, log=stored / "viewer.log") as viewer:
        url = viewer.wait_for(r"http://\S+/")[0]

        def get(route, **query):
            with urllib.request.urlopen(f"{url}api/{route}?{urllib.parse.urlencode(query)}") as response:
                return json.load(response)

        assert {run["name"] for run in get("runs")} == set(TURNS)
        for name in TURNS:
            episodes = exported_episodes(stored / name)
            listed = json.dumps(get("episodes", run=name))
            assert get("overview", run=name)["episodes"] == len(episodes)
            for episode in episodes:
                assert episode["id"] in listed
                assert get("episode", run=name, id=episode["id"])["metrics"] == episode["metrics"]
                tokens = get("tokens", run=name, id=episode["id"], branch=0)
                assert tokens["ids"] in [sequence["token_ids"] for sequence in episode["sequences"]]

        for name in ("format-2/run", "format-2/run/evals/001", "format-2/run/evals/002", "format-2/team"):
            figures = read_lines(stored / name / "metrics.jsonl")[-1]
            del figures["step"]
            assert get("overview", run=name)["last"].items() >= figures.items()
        assert "checkpoint" in json.dumps(get("timeline", run="format-2/run"))


@pytest.mark.parametrize(("name", "new_turns"), list(zip(TRAINED, [6, 10, 10, 10], strict=True)))
def test_it_resumes_and_all_its_versions_pass_the_audit(stored, name, new_turns, monkeypatch):
    engines_in_process(monkeypatch)
    run = stored / name
    metrics = read_lines(run / "metrics.jsonl")
    episodes = exported_episodes(run)

    log = longrein_here("train", run / "config.toml", "steps=3").stderr

    assert "Resuming from step 2" in log and "was None" not in log
    assert read_lines(run / "metrics.jsonl")[:-1] == metrics
    assert_still_has(exported_episodes(run), episodes)
    assert audited_turns(run) == TURNS[name] + new_turns


def test_an_evaluation_with_faults_can_be_run_again_and_loses_no_episode(stored, monkeypatch):
    engines_in_process(monkeypatch)
    name = "format-2/run/evals/002"
    longrein_here("eval", stored / name / "config.toml")

    latest = max((stored / name).parent.iterdir())
    figures = read_lines(latest / "metrics.jsonl")[-1]
    assert (figures["eval/episodes"], figures["eval/faults"]) == (2, 0)
    assert_still_has(exported_episodes(stored / name), episodes_when_stored(name))


@pytest.mark.slow
def test_a_tinker_checkpoint_samples_and_trains_on_as_it_did(stored):
    answers = json.loads((ANSWERS / "tinker.json").read_text())
    data = [datum(answers["tokens"], weights=[1.0] * len(answers["logprobs"]))]

    with tinker_server(stored / "format-2/model", stored / "format-2/tinker"):
        service = tinker.ServiceClient()
        checkpoints = service.create_rest_client().list_user_checkpoints().result().checkpoints
        assert {checkpoint.tinker_path for checkpoint in checkpoints} == {answers["state"], answers["sampler"]}

        sampler = service.create_sampling_client(model_path=answers["sampler"]).result()
        greedy = tinker.SamplingParams(max_tokens=6, temperature=0)
        [sampled] = sampler.sample(tinker.ModelInput.from_ints(answers["prompt"]), 1, greedy).result().sequences
        assert list(sampled.tokens) == answers["greedy_tokens"]
        assert list(sampled.logprobs) == pytest.approx(answers["greedy_logprobs"], abs=1e-4)

        trainer = service.create_training_client_from_state_with_optimizer(answers["state"]).result()
        [before] = trainer.forward_backward(data, "cross_entropy").result().loss_fn_outputs
        trainer.optim_step(tinker.AdamParams(learning_rate=answers["learning_rate"])).result()
        [after] = trainer.forward(data, "cross_entropy").result().loss_fn_outputs
        assert before["logprobs"].tolist() == pytest.approx(answers["logprobs"], abs=1e-4)
        # A weight may round to the next bf16 value on another processor. Without Adam's state, the gap is far wider.
        assert after["logprobs"].tolist() == pytest.approx(answers["logprobs_after_a_step"], abs=5e-3)
