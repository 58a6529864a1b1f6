"""A run's `chat_template_kwargs`, from the command line to the stored prompt."""

import openai

from longrein.diagnostics.audit import audit
from longrein.models.files import ModelFiles
from longrein.runtime.run_folder import RunFolder
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trajectories.reader import Trajectories
from tests.support.commands import in_background, longrein_here
from tests.support.fake_parts import engines_in_process
from tests.support.gateway import user
from tests.support.models import CHATML
from tests.support.tiny_run import write_config


def write_template(folder):
    (folder / "moods.jinja").write_text("Be {{ mood | default('plain') }}.\n" + CHATML)
    return folder / "moods.jinja"


def first_lines(run):
    vocabulary = ChatModel.load(ModelFiles(run.policy().tokenizer)).vocabulary
    with Trajectories.in_folder(run.trajectories) as stored:
        trees = [stored.tree(episode.id) for episode in stored.episodes()]
    return {vocabulary.decode(tree.prompt(turn).tolist()).splitlines()[0] for tree in trees for turn in tree.turns}


def test_a_config_gives_them_to_every_prompt_and_the_run_passes_its_audit(tiny_model, tmp_path, monkeypatch):
    engines_in_process(monkeypatch)
    overrides = f"chat_template={write_template(tmp_path)}", "chat_template_kwargs.mood=brief", "rollout.max_tokens=4"
    longrein_here("eval", write_config(tmp_path, tiny_model), *overrides)
    run = RunFolder(tmp_path / "run/evals/001")
    assert first_lines(run) == {"Be brief."}
    report = audit(run.policy(), sample=2)
    assert report.prompts_checked >= 4 and not report.problems


def test_serve_gives_them_in_place_of_a_requests_own(tiny_model, tmp_path):
    command = ["serve", "--model", tiny_model, "--port", 0, "--run-dir", tmp_path / "run"]
    command += ["--chat-template", write_template(tmp_path), "--chat-template-kwargs"]
    assert "takes a JSON object" in longrein_here(*command, "mood=brief", code=1).stderr
    with in_background(*command, '{"mood": "brief"}', log=tmp_path / "log", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        with openai.OpenAI(base_url=server.wait_for(r"http://\S+/v1")[0], api_key="any") as client:
            requested = {"chat_template_kwargs": {"mood": "wordy"}}
            client.chat.completions.create(model="x", messages=[user("Q")], max_tokens=1, extra_body=requested)
        server.wait_for("another mood")
    assert first_lines(RunFolder(tmp_path / "run")) == {"Be brief."}
