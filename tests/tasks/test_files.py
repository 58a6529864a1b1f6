import csv
import io
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from longrein.tasks.samplers import Shuffle
from longrein.tasks.suite import TaskSuite
from longrein.types.errors import LongreinError

ROW = json.dumps({"prompt": "café\u2028next", "verifier": "true"}, ensure_ascii=False)


def load(tmp_path, data, name="tasks.jsonl", **settings):
    (tmp_path / name).write_bytes(data)
    return TaskSuite.model_validate({"source": name, **settings}, context={"folder": tmp_path}).chosen()


def as_parquet(rows):
    sink = io.BytesIO()
    names = dict.fromkeys(name for row in rows for name in row)
    pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), sink)
    return sink.getvalue()


@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "\ufeff{0}\r\n{0}", "\n{0}\n  \n{0}\n\n", "{0}\r{0}\r"])
def test_a_file_loads_as_people_save_it(tmp_path, layout):
    tasks = load(tmp_path, layout.format(ROW).encode())
    assert [task.prompt for task in tasks] == ["café\u2028next"] * 2


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '{"prompt": "Go."}\n'), ("a.csv", "prompt\nGo.\n")])
def test_a_file_in_a_wide_encoding_is_refused_with_the_fix(tmp_path, name, text, encoding):
    with pytest.raises(LongreinError, match=rf"{name}, line 1: this is not UTF-8\. Save the file as UTF-8"):
        load(tmp_path, text.encode(encoding), name)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (b'{"prompt": "a", "verifier": "true"', "column"),
        (b'{"promt": "a", "verifier": "true"}', "Did you mean 'prompt'"),
        (b'{"verifier": "true"}', "prompt: this key is required"),
        (b'{"prompt": " ", "verifier": "true"}', "prompt"),
        (b'{"prompt": "a", "verifier": "true", "files": {"../x": ""}}', r"no '\.\.'"),
        (b'{"prompt": "a", "verifier": {"function": "absent.py:f"}}', "absent.py"),
        (b'{"id": "tasks:1", "prompt": "a", "verifier": "true"}', "earlier row"),
        (b'{"prompt": "caf\xe9", "verifier": "true"}', "UTF-8"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, words):
    with pytest.raises(LongreinError, match=f"line 2: .*{words}"):
        load(tmp_path, ROW.encode() + b"\n" + row)


ROWS = [
    {"id": "a", "prompt": 'Say "x", then;\ny', "verifier": "[ -f a ]", "files": {"a": "1"}},
    {"id": "b", "prompt": "{braces}", "verifier": "{ true; }", "files": {"b": ""}, "metadata": {"level": 2}},
]


@pytest.mark.parametrize("form", ["list.json", "pretty.json", "x.parquet", "comma.csv", "semicolon.csv", "tab.tsv"])
def test_each_format_gives_the_same_tasks(tmp_path, form):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[1], delimiter={"s": ";", "t": "\t"}.get(form[0], ","))
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in ROWS)
    texts = {"list.json": json.dumps(ROWS), "pretty.json": "\n".join(json.dumps(row, indent=2) for row in ROWS)}
    data = as_parquet(ROWS) if "parquet" in form else texts.get(form, f"\ufeff{text.getvalue()}\r\n").encode()
    assert load(tmp_path, data, form) == load(tmp_path, "\n".join(map(json.dumps, ROWS)).encode())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('prompt,verifier\n"two\nlines",true\n\n,true\n', "line 5: prompt"),
        ("prompt,verifier\nOne, two,true\n", "line 2: a value has no column name"),
        ('prompt,files\nx,"{""a"": }"\n', "line 2: .* is not valid JSON"),
        ('prompt,files\nx,"{""a"": ""\\ud800""}"\n', "line 2: it has half of a surrogate pair"),
        ('prompt,verifier\n"open,true\n', "line 2: .*quotes"),
    ],
)
def test_a_bad_csv_row_is_named_with_its_line(tmp_path, text, words):
    with pytest.raises(LongreinError, match=words):
        load(tmp_path, text.encode(), "tasks.csv")


def test_a_csv_file_may_be_typed_loosely_and_json_keeps_its_nulls(tmp_path):
    [task] = load(tmp_path, b'ID, Prompt\na, "One, two"\n', "tasks.csv")
    assert (task.id, task.prompt) == ("a", "One, two")
    assert load(tmp_path, b'{"prompt": "x", "image": null, "metadata": {"a": null}}')[0].metadata == {"a": None}


def test_a_source_is_filtered_and_split(tmp_path):
    data = "\n".join(
        json.dumps({"id": f"t{i}", "prompt": "x", "metadata": {"level": i % 3}}) for i in range(300)
    ).encode()

    def ids(**settings):
        return {task.id for task in load(tmp_path, data, **settings)}

    assert ids(include=["t1?"], exclude=["t13"], where={"level": [1, 2]}, limit=4) == {"t10", "t11", "t14", "t16"}
    most = ids(part=[0, 0.9])
    rest = ids(part=[0.9, 1])
    assert len(most | rest) == 300 and not most & rest and 15 < len(rest) < 45
    with pytest.raises(LongreinError, match="Did you mean 'level'"):
        ids(where={"levl": 1})


def test_a_row_whose_messages_are_broken_can_be_excluded(tmp_path):
    data = b'id,prompt\ngood,Go.\nbroken,"[{""role"": ""user"", ""content"": }]"\n'
    with pytest.raises(LongreinError, match=r"line 3: .* is not valid JSON"):
        load(tmp_path, data, "tasks.csv")
    assert [task.id for task in load(tmp_path, data, "tasks.csv", exclude=["broken"])] == ["good"]


def test_rows_without_ids_keep_their_side_of_a_split_when_the_file_is_edited(tmp_path):
    data = "\n".join(json.dumps({"prompt": f"p{i}"}) for i in range(100)).encode()
    before, after = ([task.prompt for task in load(tmp_path, text, part=[0.8, 1])] for text in (data, b"\n" + data))
    assert before == after


def test_a_mix_is_drawn_by_weight_and_not_by_size(tmp_path):
    for name, count in (("small", 2), ("large", 50)):
        (tmp_path / f"{name}.jsonl").write_text('{"prompt": "x"}\n' * count)
    table = {"kind": "mix", "sources": [{"source": "small.jsonl", "weight": 3}, {"source": "large.jsonl"}]}
    tasks = TaskSuite.model_validate(table, context={"folder": tmp_path}).chosen()
    state = {"seed": 0}
    drawn = Counter(Shuffle().next(tasks, state).id for _ in range(200))
    assert (drawn["small:1"], drawn["small:2"], len(drawn)) == (75, 75, 52)
