import json

import pytest

from longrein.core.errors import LongreinError
from longrein.tasks.jsonl import JsonlTasks

ROW = json.dumps({"prompt": "café\u2028next", "verifier": "true"}, ensure_ascii=False)


def load(tmp_path, data):
    (tmp_path / "tasks.jsonl").write_bytes(data)
    return JsonlTasks(source=tmp_path / "tasks.jsonl").load()


@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "\ufeff{0}\r\n{0}", "\n{0}\n  \n{0}\n\n", "{0}\r{0}\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_loads_as_people_save_it(tmp_path, layout, encoding):
    tasks = load(tmp_path, layout.format(ROW).removeprefix("\ufeff" * (encoding != "utf-8")).encode(encoding))
    assert [task.prompt for task in tasks] == ["café\u2028next"] * 2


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
