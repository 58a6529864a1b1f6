"""`longrein sft` and `longrein reward`."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from longrein.diagnostics.export import ExportFormat, export
from longrein.models.files import ModelFiles
from longrein.orchestrator.sources.examples import DataSource, Reader
from longrein.tasks.samplers import draw
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.errors import LongreinError
from tests.support.commands import longrein_here, read_lines
from tests.support.gateway import assistant, user
from tests.support.materials import Family
from tests.support.models import reference_logprobs, reference_model

WORDS = ["list", "the", "files", "tool", "name", "think", "folder", "answer"]


def words(seed):
    return " ".join(random.Random(seed).choices(WORDS, k=4))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_config(folder, model, rows, held_out, more=""):
    write_rows(folder / "train.jsonl", rows), write_rows(folder / "eval.jsonl", held_out)
    (folder / "run.toml").write_text(f"""
run_dir = "{folder}/run"
model = "{model}"
batch_size = 8
data.source = "train.jsonl"
eval.data.source = "eval.jsonl"
trainer.learning_rate = 3e-3
{more}""")
    return folder / "run.toml"


def targets(folder, tmp_path, rows, **settings):
    """For each row's branches, the text of each trained span."""
    model = ChatModel.load(files := ModelFiles(folder))
    examples = Reader(model, files, "chats", 0).read(DataSource(source=write_rows(tmp_path / "rows", rows), **settings))
    return [
        [[model.vocabulary.decode(np.frombuffer(b.ids, "<i4")[slice(*span)]) for span in b.spans] for b in example]
        for example in examples
    ]


def test_sft_lowers_the_held_out_loss_which_is_transformers_own(tiny_model, tmp_path):
    def chat(seed):
        return {"messages": [user(words(seed)), assistant("hello world")]}

    more = "eval.every = 3\nsteps = 200\ncallbacks = [{patience = 1}]\ntrainer.checkpoint_every = 50"
    config = write_config(tmp_path, tiny_model, map(chat, range(64)), [chat(100)], more)
    result = json.loads(longrein_here("sft", config, "steps=12", "--json").stdout)
    assert result["after"] < result["before"] / 2
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    messages = chat(100)["messages"]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # The last is a newline after the stop token.
    for folder, loss in ((tiny_model, result["before"]), (result["model"], result["after"])):
        assert -reference_logprobs(reference_model(folder), ids, len(prompt)).mean().item() == pytest.approx(loss, 1e-4)

    write_rows(tmp_path / "eval.jsonl", [{"prompt": "list", "completion": "ZQ 7"}])
    resumed = longrein_here("sft", config, "--json")
    assert f"The held-out tasks in {tmp_path}/eval.jsonl have changed" in resumed.stderr
    result = json.loads(resumed.stdout)
    assert (result["steps"], result["before"]) == (18, None)  # It got worse from step 15, the first on these rows.


@pytest.mark.parametrize(
    "settings", [[], pytest.param(["trainer.lora.rank=4", "trainer.ranks=2"], marks=pytest.mark.slow)]
)
def test_a_reward_model_ranks_held_out_pairs_and_loads_in_transformers(tiny_model, tmp_path, settings):
    def pair(seed):
        return {"prompt": words(seed), "chosen": f"hello {words(-seed)}", "rejected": f"world {words(seed + 0.5)}"}

    held_out = list(map(pair, range(500, 540)))
    config = write_config(tmp_path, tiny_model, map(pair, range(240)), held_out, "trainer.micro_batch_tokens = 100")
    result = json.loads(longrein_here("reward", config, *settings, "trainer.profile_steps=[2]", "--json").stdout)
    assert result["steps"] == 30 and result["before"] == 0.5 and result["after"] >= 0.95
    traces = sorted((tmp_path / "run/profiles").iterdir())
    assert [path.name for path in traces] == [f"step-2-rank-{rank}.json" for rank in range(2 if settings else 1)]
    for path in traces:
        spans = {event["name"] for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"}
        assert {"step 2", "aten::mm", "MmBackward0", "Optimizer.step#AdamW.step"} <= spans
    longrein_here("export", tmp_path / "run", "--format", "model", "-o", tmp_path / "out")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")

    def score(row, key):
        chat = [user(row["prompt"]), assistant(row[key])]
        return model(tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]).logits[0, 0]

    loss = -torch.stack([score(row, "chosen") - score(row, "rejected") for row in held_out]).sigmoid().log().mean()
    assert loss.item() == pytest.approx(
        read_lines(tmp_path / "run/metrics.jsonl")[-1]["eval/loss"], 0.05 if settings else 1e-3
    )


def test_all_turns_or_the_last_are_trained_with_their_stop_token(chatml, tmp_path):
    chat = [
        user("a"),
        assistant("one"),
        user("b"),
        assistant("two") | {"weight": 0},
        user("c"),
        assistant("<|im_end|>3"),
    ]
    assert targets(chatml, tmp_path, [{"messages": chat}]) == [[["one<|im_end|>", "<|im_end|>3<|im_end|>"]]]
    assert targets(chatml, tmp_path, [{"messages": chat[:4]}], turns="last") == [[["one<|im_end|>"]]]
    assert targets(chatml, tmp_path, [{"prompt": chat[:3], "completion": "x"}]) == [[["x<|im_end|>"]]]
    row = {"prompt": chat[:2], "completion": [user("b"), assistant("y"), user("c"), assistant("z")]}
    assert targets(chatml, tmp_path, [row]) == [[["y<|im_end|>", "z<|im_end|>"]]]


def test_a_csv_reply_that_looks_like_json_stays_text(chatml, tmp_path):
    (tmp_path / "rows.csv").write_text('Prompt,COMPLETION\na,"{""a"": 1}"\nb,[1] says so\n')
    model = ChatModel.load(files := ModelFiles(chatml))
    rows = Reader(model, files, "chats", 0).read(DataSource(source=tmp_path / "rows.csv"))
    replies = [np.frombuffer(branch.ids, "<i4")[branch.spans[0][0] : -1] for [branch] in rows]
    assert list(map(model.vocabulary.decode, replies)) == ['{"a": 1}', "[1] says so"]


def whole_texts(folder, path, **settings):
    model = ChatModel.load(files := ModelFiles(folder))
    rows = Reader(model, files, "chats", 0).read(DataSource(source=path, **settings))
    return [model.vocabulary.decode(np.frombuffer(branch.ids, "<i4")) for [branch] in rows]


def test_a_csv_cell_is_trained_as_it_is_written(chatml, tmp_path):
    (tmp_path / "rows.csv").write_text("My examples\n\nprompt,completion\ndef f(x):,    return x\nVersion?,1.10\n")
    code, version = whole_texts(chatml, tmp_path / "rows.csv")
    assert code.endswith("assistant\n    return x<|im_end|>")
    assert version.endswith("assistant\n1.10<|im_end|>")


def test_a_system_column_is_the_system_message_and_is_not_trained(chatml, tmp_path):
    rows = [
        {"system": "Be brief.", "prompt": "a", "completion": "b"},
        {"system": "Be brief.", "messages": [user("a"), assistant("b")]},
        {"messages": [{"role": "system", "content": "Be brief."}, user("a"), assistant("b")]},
    ]
    [text] = set(whole_texts(chatml, write_rows(tmp_path / "rows.jsonl", rows)))
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert targets(chatml, tmp_path, rows) == [[["b<|im_end|>"]]] * 3


def test_an_input_column_is_no_obstacle_if_it_is_empty_or_in_the_chat_or_ignored(chatml, tmp_path):
    rows = [{"prompt": "Sum 1 2", "input": text, "completion": "3", "author": "me"} for text in ("", "1 2", "other")]
    assert len(targets(chatml, tmp_path, rows[:2])) == 2
    assert len(targets(chatml, tmp_path, rows, ignore=["input"])) == 3


@pytest.mark.parametrize(
    ("family", "stop"), [("qwen3", "<|im_end|>"), ("gptoss", "<|return|>"), ("glm4moe", "<|user|>")]
)
def test_reasoning_that_the_template_drops_later_is_still_trained(family, stop, tmp_path):
    chat = [user("a"), assistant("one") | {"reasoning_content": "first"}]
    chat += [user("b"), assistant("two") | {"reasoning_content": "second"}]
    [[[one], [two]]] = targets(Family.named(family).write(tmp_path / "model"), tmp_path, [{"messages": chat}])
    assert "first" in one and one.endswith(f"one{stop}") and "second" in two and two.endswith(f"two{stop}")


async def test_each_export_of_an_episode_gives_what_was_sampled(rig, chatml, tmp_path):
    episode = await rig.open()
    rig.replies[:] = ["one", "two"]
    await rig.chat(episode, [user("a")])
    await rig.chat(episode, [user("a"), assistant("one"), user("b")])
    for kind in ("jsonl", "sft"):
        export(rig.run, ExportFormat(kind), tmp_path / kind)
        assert targets(chatml, tmp_path, read_lines(tmp_path / kind)) == [[["one<|im_end|>", "two<|im_end|>"]]]


def test_sources_are_mixed_by_weight_and_each_is_gone_through_whole():
    state = {"seed": 0}
    drawn = [draw({"a": (30, 3.0), "b": (5, 1.0)}, state) for _ in range(40)]
    assert sorted(drawn) == [("a", n) for n in range(30)] + [("b", n // 2) for n in range(10)]
    assert sorted(draw({"a": (30, 1.0), "b": (5, 1.0)}, state)[0] for _ in range(4)) == list("aabb")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "x"}, "line 2: it has no 'prompt'. A row has \"messages\""),
        ({"messages": [user("a")]}, "line 2: it needs an assistant message"),
        ({"messages": [{"from": "human", "value": "a"}]}, "line 2: .*role"),
        ({"messages": [user("a"), {"role": "assistant"}]}, "line 2: message 2 of messages has no content"),
        ({"messages": [user("a"), assistant(float("nan"))]}, "line 2: the content of message 2 .* must be text"),
        ({"prompt": "a", "completion": float("nan")}, "line 2: its completion is NaN"),
        ({"prompt": "a", "completion": 1.10}, "line 2: its completion, 1.1, is not stored as text"),
        ({"prompt": "Sum.", "input": "1 2", "completion": "3"}, "line 2: its 'input' would not be trained on"),
        ({"prompt": "a", "completion": "b", "label": False}, "line 2: its 'label' would not be trained on"),
        ({"prompt": "a", "completion": "b", "sytem": "c"}, "line 2: unknown column 'sytem'. Did you mean 'system'"),
        ({"prompt": "a", "competion": "b"}, "line 2: it has no 'completion'. Did you mean that by 'competion'"),
        ({"messages": "hello"}, "line 2: messages must be a list"),
        ({"token_ids": [1, 10**6], "loss_mask": [0, 1]}, "line 2: token_ids must be of this model"),
        ({"prompt": "zq" * 2000, "completion": "a"}, "line 2: .* context is 2048. Set `max_tokens`"),
    ],
)
def test_a_bad_row_is_named(tiny_model, tmp_path, row, words):
    with pytest.raises(LongreinError, match=words):
        targets(tiny_model, tmp_path, [{"prompt": "a", "completion": "b"}, row])
