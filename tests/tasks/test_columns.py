"""What the columns of a task file mean, rows from verl and SkyRL among them."""

import csv
import io
import json

import openpyxl
import pytest

from longrein.tasks.maths import MathVerifier
from longrein.types.errors import LongreinError
from tests.support.scripted_run import runner_on, tasks_of
from tests.tasks.test_files import as_parquet, load

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2+2?"}]
VERL_ROW = {
    "data_source": "mine/sums",
    "prompt": CHAT,
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 0},
}
SKYRL_ROW = {"data_source": "mine/sums", "prompt": CHAT, "env_class": "gsm8k", "reward_spec": {"ground_truth": "4"}}


def as_lines(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def as_csv(*rows):
    """`csv` prints a list or an object as Python does, and so does pandas."""
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("row", [VERL_ROW, SKYRL_ROW])
@pytest.mark.parametrize(
    ("name", "write"), [("t.jsonl", as_lines), ("t.csv", as_csv), ("t.parquet", lambda row: as_parquet([row]))]
)
def test_rows_of_verl_and_skyrl_load_as_they_are(tmp_path, row, name, write):
    [task] = load(tmp_path, write(row), name)
    assert task.chat() == CHAT
    assert task.prompt == "Be brief.\n\nWhat is 2+2?"
    assert (task.source_name, task.solution.reply, task.verifier) == ("mine/sums", r"\boxed{4}", MathVerifier())
    assert task.metadata == {key: value for key, value in row.items() if key != "prompt"}


@pytest.mark.parametrize(("reply", "reward"), [("It is 4.", 1), ("It is 5.", 0)])
async def test_the_built_in_agent_asks_a_rows_messages_once_and_the_reply_is_graded(rig, tmp_path, reply, reward):
    [task] = load(tmp_path, as_lines(VERL_ROW))
    rig.replies.append(reply)
    async with runner_on(rig, [task], {"kind": "env"}) as runner:
        scored = await runner.run(task, temperature=1.0, group="g")
    [call] = rig.engine.log
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nWhat is 2+2?" in rig.decode(call.prompt)
    assert scored.reward == reward


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"ability": "code"}, "its ability is 'code'"),
        ({"reward_model": {"ground_truth": {"target": ["Paris"]}}}, "is not one number or formula"),
        ({"reward_model": {"ground_truth": '{"inputs": ["1"], "outputs": ["2"]}'}}, "is not one number or formula"),
        ({"reward_model": {"ground_truth": float("nan")}}, "is not one number or formula"),
        ({"reward_model": {"ground_truth": "Paris"}}, "is words"),
        ({"reward_model": {"style": "model", "ground_truth": "2"}}, "for a reward model"),
        ({"env_class": "text2sql"}, 'kind = "skyrl-gym"'),
        ({"images": [{"path": "a.png"}]}, "a prompt can only be text"),
        ({"prompt": [{"role": "user"}]}, "message 1 of prompt has no content"),
        ({"prompt": [{"from": "human", "value": "Hi"}]}, "message 1 of prompt needs a role"),
    ],
)
def test_a_row_that_would_be_graded_wrongly_is_refused(tmp_path, columns, words):
    with pytest.raises(LongreinError, match=f"tasks.jsonl, line 2: .*{words}"):
        load(tmp_path, as_lines(VERL_ROW, VERL_ROW | columns))


def test_a_verifier_of_your_own_takes_the_rows_that_are_not_maths(tmp_path):
    [task] = load(tmp_path, as_lines(VERL_ROW | {"ability": "code"}), verifier="true")
    assert (task.verifier.command, task.solution) == ("true", None)


def test_columns_of_other_names_are_read_as_keys_and_a_worked_solution_is_never_run(tmp_path):
    row = {"problem": "Half of 1?", "answer": 0.5, "solution": "So it is 1/2."}
    [task] = load(tmp_path, as_lines(row), columns={"problem": "prompt", "answer": "ground_truth"})
    assert (task.prompt, task.verifier) == ("Half of 1?", MathVerifier())
    assert (task.solution.command, task.solution.reply) == ("true", "So it is 1/2.")
    with pytest.raises(LongreinError, match="names 'anser', and no row"):
        load(tmp_path, as_lines(row), columns={"problem": "prompt", "anser": "ground_truth"})


def test_an_extra_column_is_metadata(tmp_path):
    tasks = load(tmp_path, b"prompt,Level,idx\na,1.10,0\nb,2,1\n", "t.csv", where={"level": "1.10"})
    assert [task.metadata for task in tasks] == [{"level": "1.10", "idx": "0"}]


@pytest.mark.parametrize(
    ("column", "meant"), [("verifer", "verifier"), ("Solution", "solution"), ("file", "files"), ("ID", "id")]
)
def test_a_misspelt_key_is_refused_unless_it_is_said_to_be_metadata(tmp_path, column, meant):
    data = as_lines({"prompt": "a", column: "x"})
    with pytest.raises(LongreinError, match=f"line 1: unknown key '{column}'. Did you mean '{meant}'"):
        load(tmp_path, data)
    assert load(tmp_path, data, columns={column: "metadata"})[0].metadata == {column: "x"}


def test_a_verifier_object_may_be_text_in_a_cell(tmp_path):
    verifier = {"command": "test -e 'a b'", "timeout": 7}
    [expected] = load(tmp_path, as_lines({"prompt": "a", "verifier": verifier}))
    as_text = {"prompt": "a", "verifier": json.dumps(verifier)}
    files = {
        "t.parquet": as_parquet([as_text]),
        "t.jsonl": as_lines(as_text),
        "t.csv": as_csv({"prompt": "a", "verifier": verifier}),
    }
    assert (expected.verifier.command, expected.verifier.timeout) == ("test -e 'a b'", 7)
    assert [load(tmp_path, data, name)[0].verifier for name, data in files.items()] == [expected.verifier] * 3


@pytest.mark.parametrize(
    "text", ["{command: true}", '{ command = "true" }', "{“command”: “true”}", "{'command': 'true'", '["true"]']
)
def test_an_object_that_cannot_be_read_is_not_run_as_a_command(tmp_path, text):
    with pytest.raises(LongreinError, match="line 1: "):
        load(tmp_path, as_lines({"prompt": "a", "verifier": text}))


@pytest.mark.parametrize("command", ['{ "$PYTHON" a.py; }', "{ x=1; true; } > log", '[ "a" = a ]', "[[ -f a ]]"])
def test_a_command_with_brackets_stays_a_command(tmp_path, command):
    assert load(tmp_path, as_lines({"prompt": "a", "verifier": command}))[0].verifier.command == command


@pytest.mark.parametrize("title", ["My tasks\n\n", "Tasks, by level, for May;\n", "Exported;today\nBy;me\n;\n"])
def test_a_table_may_stand_below_a_title(tmp_path, title):
    [task] = load(tmp_path, f"{title}Prompt;Verifier\nOne, two;true\n".encode(), "t.csv")
    assert (task.prompt, task.verifier.command) == ("One, two", "true")
    assert task.id == f"t:{title.count(chr(10)) + 2}"


def test_text_below_such_a_table_is_not_a_task(tmp_path):
    with pytest.raises(LongreinError, match="line 4: '```' is not a whole row"):
        load(tmp_path, b"```csv\nprompt,verifier\na,true\n```\n", "t.csv")


def test_a_row_of_totals_is_not_a_task(tmp_path):
    with pytest.raises(LongreinError, match="line 4: this looks like a row of totals"):
        load(tmp_path, b"prompt,ground_truth\n1+1,2\n2+2,4\nTotal,6\n", "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\na,    return x\n"b, c","One, ""two"",  three"\n',
        'id, prompt\na,     return x\n"b, c", "One, ""two"",  three"\n',
        'id,     prompt\na,      "    return x"\n"b, c", "One, ""two"",  three"\n',
    ],
)
def test_only_the_padding_that_the_header_shows_is_taken_off_a_cell(tmp_path, text):
    tasks = load(tmp_path, text.encode(), "t.csv")
    assert [(task.id, task.prompt) for task in tasks] == [("a", "    return x"), ("b, c", 'One, "two",  three')]


def test_a_spreadsheet_loads(tmp_path):
    rows = [["My tasks"], [], ["ID", "Prompt", "Verifier", "Level"], [7, "  Indented", '{"command": "true"}', 2]]
    [task] = load(tmp_path, as_workbook(Notes=[["Written in May"]], Tasks=rows), "t.xlsx")
    assert (task.id, task.prompt, task.verifier.command, task.metadata) == ("7", "  Indented", "true", {"level": 2})
    with pytest.raises(LongreinError, match=r"t\.xlsx, row 5: prompt"):
        load(tmp_path, as_workbook(Tasks=[*rows, [8]]), "t.xlsx")
    with pytest.raises(LongreinError, match="the sheets Train, Test"):
        load(tmp_path, as_workbook(Train=rows, Test=rows), "t.xlsx")


@pytest.mark.parametrize(
    ("name", "words"),
    [("t.xlsx", "Cannot read the spreadsheet"), ("t.parquet", "Cannot read the file"), ("t.jsonl.gz", "is compressed")],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, name, words):
    with pytest.raises(LongreinError, match=words):
        load(tmp_path, b"\x1f\x8b\x08", name)


@pytest.mark.parametrize("choice", [{"exclude": "rows:2"}, {"where": {"data_source": "maths"}}])
def test_a_row_that_cannot_be_graded_can_be_left_out(tmp_path, choice):
    maths = {"prompt": "6 times 7?", "data_source": "maths", "reward_model": {"ground_truth": "42"}}
    code = maths | {"data_source": "code", "ability": "code"}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(maths)}\n{json.dumps(code)}\n")
    with pytest.raises(LongreinError, match="`exclude` or `where`"):
        tasks_of(source=tmp_path / "rows.jsonl")
    assert [task.id for task in tasks_of(source=tmp_path / "rows.jsonl", **choice)] == ["rows:1"]


def test_messages_as_json_text_are_messages_and_other_text_stays_text(tmp_path):
    prompts = [json.dumps(CHAT), f"{json.dumps(CHAT)} is JSON, like {json.dumps(CHAT)}"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    chat, text = tasks_of(source=tmp_path / "rows.jsonl")
    assert (chat.chat(), text.prompt) == (CHAT, prompts[1])
