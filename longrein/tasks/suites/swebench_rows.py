"""A SWE-bench row as the `swebench` package grades it. Rows older than its version 5 lack the script and the image."""

import json
import re
import shlex
from typing import Any

from pydantic import BaseModel, Field, field_validator

from longrein.core.errors import LongreinError

_IMAGE, _GYM_IMAGE = "swebench/sweb.eval.x86_64.{id_1776}:latest", "xingyaoww/sweb.eval.x86_64.{id_s}:latest"
_COMMANDS = {
    "django/django": "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
    "sphinx-doc/sphinx": "tox --current-env -epy39 -v --",
    "sympy/sympy": "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose",
}
_PARSERS = {"astropy", "django", "matplotlib", "pydicom", "pylint", "requests", "scikit", "seaborn", "sphinx", "sympy"}
"""The projects whose output plain pytest's parser does not read."""
_REBUILDS = {"astropy", "matplotlib", "scikit", "requests"}
"""Their images hold compiled code, or a copy of the source, which a patch does not reach by itself."""
_DATA = (".json", ".png", ".csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


class Instance(BaseModel, coerce_numbers_to_str=True):
    instance_id: str = Field(min_length=1)
    repo: str
    base_commit: str
    problem_statement: str
    test_patch: str = ""
    patch: str = ""
    version: str = ""
    FAIL_TO_PASS: list[str]
    PASS_TO_PASS: list[str] = []
    image: str | None = None
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: str = "pass_and_fail"
    image_assets: Any = None

    @field_validator("FAIL_TO_PASS", "PASS_TO_PASS", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value


def files_in(patch: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?m)^diff --git a/.* b/(.*)$", patch)))


def graded_fields(instance: Instance, image: str | None, test_command: str | None, source: str) -> dict[str, Any]:
    if instance.image_assets:
        raise LongreinError("image_assets, which SWE-bench Multimodal needs, are not supported.")
    name, project = instance.instance_id.lower(), instance.repo.rpartition("/")[2].partition("-")[0]
    pattern = image or instance.image or (_GYM_IMAGE if "swe-gym" in source.lower() else _IMAGE)
    spellings = {"id": name, "id_1776": name.replace("__", "_1776_"), "id_s": name.replace("__", "_s_")}
    return instance.model_dump(exclude={"problem_statement", "patch", "test_patch"}) | {
        "image": re.sub(r"\{(\w+)\}", lambda match: spellings.get(match[1], match[0]), pattern),
        "eval_script": instance.eval_script or _script(instance, project, test_command),
        "log_parser": instance.log_parser or f"parse_log_{project if project in _PARSERS else 'pytest'}",
    }


def _script(instance: Instance, project: str, test_command: str | None) -> str:
    targets = [path for path in files_in(instance.test_patch) if not path.endswith(_DATA)]
    if project == "django":
        targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
    elif instance.repo not in _COMMANDS and not all(path.endswith(".py") for path in targets) and not test_command:
        targets = list(dict.fromkeys(test.partition("::")[0] for test in instance.FAIL_TO_PASS + instance.PASS_TO_PASS))
    install = "." if project == "requests" else "--no-deps --no-build-isolation -e ."
    lines = [
        "#!/bin/bash",
        "set -uxo pipefail",
        "source /opt/miniconda3/bin/activate",
        "conda activate testbed",
        "cd /testbed",
        "export LANG=C.UTF-8 PYTHONIOENCODING=utf8",
        *([f"python -m pip install {install}"] if project in _REBUILDS else []),
        f"git apply -v - <<'END_OF_TEST_PATCH'\n{instance.test_patch}\nEND_OF_TEST_PATCH",
        ": '>>>>> Start Test Output'",
        f"{test_command or _COMMANDS.get(instance.repo, 'pytest -rA')} {shlex.join(targets)}".strip(),
        ": '>>>>> End Test Output'",
    ]
    return "\n".join(lines) + "\n"
