"""The manual's own commands and snippets. Each is read as Longrein reads it, and those that need no GPU are run."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
import typer.main

from longrein.cli.main import app
from longrein.config.loading import load_config
from longrein.orchestrator.commands.replay import ReplayConfig
from longrein.orchestrator.commands.supervised import SupervisedConfig
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.partial_configs import load_engine
from longrein.tinker.serve import TinkerConfig
from tests.support.commands import REPOSITORY, in_background, longrein, read_lines

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
SHAPES = {"sft": SupervisedConfig, "reward": SupervisedConfig, "replay": ReplayConfig}


def blocks(language, page=None):
    """Return the code blocks of one language, from every page or from those with this name."""
    texts = (path.read_text() for path in PAGES if page in (None, path.stem))
    return [code for text in texts for code in re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A reader's: what `longrein init` writes, the examples, and each snippet that opens with its file's name."""
    longrein("init", tmp_path)
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    for code in blocks("python"):
        if named := re.match(r"# (\w+\.py)", code):
            (tmp_path / named[1]).write_text(code)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_each_command_has_flags_files_and_overrides_that_exist(folder, subtests):
    lines = [line for code in blocks("sh") for line in code.replace("\\\n", "").splitlines()]
    commands = [match[1] for line in lines if (match := re.search(r"(?:^ *|&& |-- )longrein (.*)", line))]
    assert len(commands) > 40
    for line in (line for line in commands if "[key=value]" not in line and "|" not in line):
        with subtests.test(line):
            command = typer.main.get_command(app)
            words = shlex.split(line, comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            given = command.make_context(command.name, words).params
            if command.name == "engine":
                load_engine(given["settings"])
            elif command.name == "tinker":
                load_config({"model": given["model"], "run_dir": "run"}, given["settings"] or (), TinkerConfig)
            elif str(given.get("config")).endswith(".toml"):
                load_config(Path(given["config"]), given["overrides"] or (), SHAPES.get(command.name, RunConfig))


def test_each_table_is_a_config_that_loads(folder, subtests):
    tables = [table for code in blocks("toml") if "project" not in (table := tomllib.loads(code))]
    assert len(tables) > 15
    for table in tables:
        with subtests.test(str(table)):
            around = {"run_dir": "run", "model": "model"} | ({"eval": {"every": 1}} if "callbacks" in table else {})
            if "tasks" in table and not table["tasks"].keys() & {"kind", "source"}:
                table["tasks"]["source"] = "train.jsonl"
            load_config(around | table, (), SupervisedConfig if "data" in table else RunConfig)


def test_each_snippet_is_python_and_uses_only_public_names():
    import longrein

    nodes = [node for code in blocks("python") for node in ast.walk(ast.parse(code))]
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "longrein"}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("longrein")):
        used |= {f"{node.module}.{name.name}".removeprefix("longrein.") for name in node.names}
    assert len(used) > 10 and used <= set(longrein.__all__)


@pytest.mark.slow
def test_the_manuals_own_classes_and_functions_train_a_model(folder, tiny_model):
    (folder / "check.py").write_text(blocks("python", "rewards")[0])
    (folder / "tasks.jsonl").write_text(blocks("json", "rewards")[1])
    config = tomllib.loads(blocks("toml", "extending")[0]) | tomllib.loads(blocks("toml", "own-harness")[0])
    config |= {"run_dir": "run", "model": str(tiny_model), "steps": 3, "tasks": {"source": "tasks.jsonl"}}
    config |= {"sampler": {"kind": "curriculum.py:LeastSolved"}, "callbacks": [{"kind": "watch.py:Watch", "floor": 99}]}
    config |= {"rollout": {"groups_per_step": 1, "group_size": 2, "max_tokens": 4}, "sandbox": {"kind": "bubblewrap"}}
    (folder / "run.toml").write_text(tomli_w.dumps(config))
    longrein("train", "run.toml")
    [line] = read_lines(folder / "run/metrics.jsonl")  # No entropy is above the floor, so the callback has stopped it.
    assert line["train/verifier/replies"] >= 1 and line["train/faults"] == 0

    config |= {"run_dir": "again", "callbacks": [], "eval": {"tasks": config["tasks"], "allow_overlap": True}}
    (folder / "run.toml").write_text(tomli_w.dumps(config))
    subprocess.run([sys.executable, "-c", blocks("python", "python")[0]], check=True)
    assert len(read_lines(folder / "again/metrics.jsonl")) == 21 and (folder / "again/evals/001/metrics.jsonl").exists()


@pytest.mark.real(area="install")
def test_the_gateways_page_records_its_episodes(folder, smol, offline):
    offline()
    serve = shlex.split(blocks("sh", "gateway")[0].splitlines()[0], comments=True)[1:]
    with in_background(*serve, log=folder / "log") as gateway:
        gateway.wait_for("Serving")
        subprocess.run([sys.executable, "-c", blocks("python", "gateway")[0]], check=True)
        [script] = [code for code in blocks("sh", "gateway") if "curl" in code]
        script = re.sub(r"(?m)^(curl -X POST .*?) +#.*", r"""ID=$(\1 | cut -d'"' -f4)""", script).replace("/ID", "/$ID")
        subprocess.run(["bash", "-ec", script], check=True, env={"PATH": os.environ["PATH"]})
    longrein("export", next(folder.glob("runs/serve-*")), "--output", "episodes.jsonl")
    episodes = read_lines(folder / "episodes.jsonl")
    assert [(episode["reward"], len(episode["turns"])) for episode in episodes] == [(1, 1), (1, 0)]
