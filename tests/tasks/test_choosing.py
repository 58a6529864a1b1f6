"""Choosing tasks by their ids, and naming their sources."""

import json

import pytest

from longrein import LongreinError, Task, TaskSuite
from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig


class Listed(TaskSuite):
    ids: list[str]
    data_source: str = ""

    def load(self):
        if "broken" in self.ids and self.wants("broken"):
            raise LongreinError("This task cannot be loaded.")
        return [Task(task_id, task_id, source_name=self.data_source) for task_id in self.ids]


def listed(*ids, **keys):
    return {"kind": f"{__name__}:Listed", "ids": list(ids), **keys}


def chosen(folder, table):
    return TaskSuite.model_validate(table, context={"folder": folder}).chosen()


def ids(folder, table):
    return [task.id for task in chosen(folder, table)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_lists_exact_ids(tmp_path, encoding):
    (tmp_path / "ids.txt").write_text("test[a]\r\n\r\nb* \r\n", encoding=encoding)
    tasks = "test[a]", "testa", "b*", "bc", "d"
    assert ids(tmp_path, listed(*tasks, exclude="@ids.txt")) == ["testa", "bc", "d"]
    assert ids(tmp_path, listed(*tasks, include=["@ids.txt", "d*"])) == ["test[a]", "b*", "d"]
    assert ids(tmp_path, listed(*tasks, exclude="b*")) == ["test[a]", "testa", "d"]


def test_an_empty_file_includes_nothing_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert ids(tmp_path, listed("a", exclude="@empty.txt")) == ["a"]
    with pytest.raises(LongreinError, match="task is left"):
        ids(tmp_path, listed("a", include="@empty.txt"))
    with pytest.raises(LongreinError, match=r"Cannot read the file of task ids .*missing\.txt"):
        ids(tmp_path, listed("a", exclude="@missing.txt"))


def test_the_file_is_relative_to_the_config_or_to_where_an_override_is_typed(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    config = tmp_path / "project/run.toml"
    config.write_text('run_dir = "run"\nmodel = "m"\ntasks = { kind = "harbor", source = ".", exclude = "@bad.txt" }')
    monkeypatch.chdir(tmp_path)
    stored = load_config(config, ["tasks.include=@good.txt"], RunConfig).as_table()["tasks"]
    assert (stored["exclude"], stored["include"]) == ([f"@{tmp_path}/project/bad.txt"], [f"@{tmp_path}/good.txt"])


def test_a_hundred_thousand_ids_are_excluded(tmp_path):
    (tmp_path / "odd.txt").write_text("\n".join(f"task[{number}]" for number in range(1, 200_000, 2)))
    table = listed(*(f"task[{number}]" for number in range(100_000)), exclude="@odd.txt")
    assert ids(tmp_path, table) == [f"task[{number}]" for number in range(0, 100_000, 2)]


def test_a_mixs_own_ids_work_on_the_mix_and_on_its_sources(tmp_path):
    def mix(on_mix, on_sources):
        sources = [listed("t:1", "t:2", "a", **on_sources), listed("t:1", "t:2", "t:3", **on_sources)]
        return ids(tmp_path, {"kind": "mix", "sources": sources, **on_mix})

    assert mix({}, {}) == ["1/t:1", "1/t:2", "a", "2/t:1", "2/t:2", "t:3"]
    (tmp_path / "ids.txt").write_text("2/t:1\na\nt:3\n")
    exclude = {"exclude": "@ids.txt"}
    include = {"include": "@ids.txt"}
    assert mix(exclude, {}) == mix({}, exclude) == ["1/t:1", "1/t:2", "2/t:2"]
    assert mix(include, {}) == ["a", "2/t:1", "t:3"]
    assert mix({}, include) == ["a", "t:1", "t:3"]


def test_a_mix_can_exclude_a_task_that_its_source_cannot_load(tmp_path):
    mix = {"kind": "mix", "sources": [listed("a", "broken"), listed("b")]}
    with pytest.raises(LongreinError, match="cannot be loaded"):
        ids(tmp_path, mix)
    assert ids(tmp_path, mix | {"exclude": "broken"}) == ["a", "b"]


def test_each_source_of_a_mix_has_a_name(tmp_path):
    for name in ("easy.jsonl", "a/train.jsonl", "b/train.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    (tmp_path / "game.py").write_text("class Guess:\n    def __init__(self, seed): ...\n")
    sources = [
        {"source": "easy.jsonl"},
        {"source": "a/train.jsonl"},
        {"source": "b/train.jsonl"},
        {"kind": "env", "env": "game.py:Guess", "seeds": 1},
        listed("a", name="mine"),
        listed("b", data_source="openai/gsm8k"),
        listed("c", data_source="aime", name="maths"),
    ]
    tasks = chosen(tmp_path, {"kind": "mix", "sources": sources})
    names = ["easy", "train-2", "train-3", "Guess", "mine", "openai/gsm8k", "maths/aime"]
    assert [task.source_name for task in tasks] == names
    assert [task.env is not None for task in tasks] == [name == "Guess" for name in names]
    assert chosen(tmp_path, {"source": "easy.jsonl"})[0].source_name == ""
