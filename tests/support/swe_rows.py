"""One toy task, in which `twice` forgets to double, as a row of each SWE set."""

import json

from tests.support.scripted_run import tasks_of

BUGGY = "def twice(n):\n    return n\n"
FIXED = "def twice(n):\n    return 2 * n\n"
TESTS = """\
from twice import twice

def test_zero():
    assert twice(0) == 0

def test_three():
    assert twice(3) == 6
"""
TEST_FILE = "tests/test_twice.py"
THREE = f"{TEST_FILE}::test_three"
ZERO = f"{TEST_FILE}::test_zero"
PRO_ID = "instance_toy__twice-abc-vnan"


def replacing(path, old, new):
    """A patch that replaces a whole file, or adds it if there is no old text."""
    removed = old.splitlines()
    added = new.splitlines()
    origin = f"--- a/{path}" if old else "new file mode 100644\n--- /dev/null"
    header = f"diff --git a/{path} b/{path}\n{origin}\n+++ b/{path}\n"
    hunk = [f"@@ -{int(bool(old))},{len(removed)} +1,{len(added)} @@", *(f"-{line}" for line in removed)]
    return header + "\n".join([*hunk, *(f"+{line}" for line in added)]) + "\n"


COMMON = {
    "instance_id": "Toy__Twice-7",
    "repo": "toy/twice",
    "base_commit": "HEAD",
    "problem_statement": "twice() forgets to double.",
    "patch": replacing("twice.py", BUGGY, FIXED),
    "test_patch": replacing(TEST_FILE, "", TESTS),
    "FAIL_TO_PASS": [THREE],
    "PASS_TO_PASS": [ZERO],
}
GYM = COMMON | {"instance_id": "dask__dask-7", "repo": "dask/dask", "version": "2022.8"}
REBENCH = COMMON | {
    "docker_image": "toy/rebench",
    "install_config": {
        "python": "3.9",
        "test_cmd": "python -m pytest -rA --color=no",
        "log_parser": "parse_log_pytest",
    },
}
REBENCH_V2 = COMMON | {
    "language": "python",
    "image_name": "toy/rebench-v2",
    "install_config": {"test_cmd": ["python -m pytest -rA --color=no"], "log_parser": "parse_log_pytest"},
}
SMITH = {
    "instance_id": "toy__twice.abc123.flip__1",
    "repo": "swesmith/toy__twice.abc123",
    "problem_statement": COMMON["problem_statement"],
    "patch": replacing("twice.py", FIXED, BUGGY),
    "FAIL_TO_PASS": [THREE],
    "PASS_TO_PASS": [ZERO],
    "image_name": "toy/smith",
}
_FIX_AS_R2E = {
    "header": {"file": {"path": "twice.py"}},
    "minus_file": {"path": "a/twice.py"},
    "plus_file": {"path": "b/twice.py"},
    "hunks": [
        {
            "descriptor": {"old_range": {"start": 1, "length": 2}, "new_range": {"start": 1, "length": 2}},
            "line_group": {
                "all_lines": [
                    {"type": "context", "content": "def twice(n):"},
                    {"type": "deleted", "content": "    return n"},
                    {"type": "added", "content": "    return 2 * n"},
                ]
            },
        }
    ],
}
R2E = {
    "repo_name": "twice",
    "commit_hash": "abc123",
    "docker_image": "toy/r2e",
    "problem_statement": "[ISSUE]\ntwice() forgets to double.\n[/ISSUE]",
    "parsed_commit_content": json.dumps({"file_diffs": [_FIX_AS_R2E, {"header": {"file": {"path": TEST_FILE}}}]}),
    "expected_output_json": json.dumps({"test_zero": "PASSED", "test_three": "PASSED", "test_broken": "FAILED"}),
}
PRO = {key: value for key, value in COMMON.items() if key.islower()} | {
    "instance_id": PRO_ID,
    "requirements": "It doubles.",
    "interface": "Nothing is new.",
    "fail_to_pass": repr([THREE]),
    "pass_to_pass": json.dumps([ZERO]),
    "before_repo_set_cmd": f"git clean -fd\ngit checkout later -- {TEST_FILE}",
    "selected_test_files_to_run": json.dumps([TEST_FILE]),
}
_PRO_PARSER = """\
import json, re, sys
results = re.findall(r"(?m)^(PASSED|FAILED) (\\S+)", open(sys.argv[1]).read())
json.dump({"tests": [{"name": name, "status": status} for status, name in results]}, open(sys.argv[3], "w"))
"""


def write_pro_checkout(folder, base_image="debian"):
    files = {
        f"run_scripts/{PRO_ID}/run_script.sh": 'python -m pytest $REPORT --color=no "$1"\n',
        f"run_scripts/{PRO_ID}/parser.py": _PRO_PARSER,
        f"dockerfiles/base_dockerfile/{PRO_ID}/Dockerfile": f"FROM {base_image}\n",
        f"dockerfiles/instance_dockerfile/{PRO_ID}/Dockerfile": 'FROM base\nENV REPORT="-rA"\n',
    }
    return write_files(folder, files)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def load(folder, *rows, name="rows.jsonl", **settings):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tasks_of(**{"kind": "swebench", "source": folder / name} | settings)
