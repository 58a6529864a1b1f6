"""A config that trains a tiny random model through the quickstart's agent, in seconds."""

import json

from tests.support.commands import REPOSITORY

JUDGE = '''def letters(attempt):
    """The share of the reply that is lower-case letters, which even a random model can learn to raise."""
    reply = attempt.replies[0]
    return sum("a" <= character <= "z" for character in reply) / max(len(reply), 1)
'''


def write_config(folder, model):
    (folder / "judge.py").write_text(JUDGE)
    for name, count in (("train", 6), ("eval", 4)):
        rows = [{"prompt": f"{name} {i}", "verifier": {"function": "judge.py:letters"}} for i in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tiny.toml").write_text(f"""
run_dir = "{folder}/run"
model = "{model}"
steps = 6

[tasks]
source = "train.jsonl"

[eval.tasks]
source = "eval.jsonl"

[harness]
command = ["{{python}}", "{{files}}/agent.py", "{{prompt}}"]
files = ["{REPOSITORY}/examples/chores/agent.py"]

[sandbox]
kind = "bubblewrap"

[engine]
env.CUDA_VISIBLE_DEVICES = ""

[rollout]
groups_per_step = 2
group_size = 4
concurrency = 8

[trainer]
env.CUDA_VISIBLE_DEVICES = ""
learning_rate = 3e-3
checkpoint_every = 2
""")
    return folder / "tiny.toml"
