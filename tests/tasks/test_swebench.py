import asyncio
import io
import json
import re
import shlex
import tarfile

import pyarrow.parquet
import pytest

from longrein.sandboxes.base import SandboxConfig
from longrein.sandboxes.bundles import Bundle
from longrein.sandboxes.factory import SandboxFactory
from longrein.tasks.suites.swebench.prompt import issue_in
from tests.support.commands import REPOSITORY, longrein
from tests.support.gateway import gateway_rig
from tests.support.materials import cached, sdist
from tests.support.models import write_model
from tests.support.scripted_run import run_commands, runner_on, tasks_of, train_step
from tests.support.swe_rows import COMMON, load, replacing

DATA = REPOSITORY.parent / "shared/data/swebench"
INSTANCE = "marshmallow-code__marshmallow-1343"
NEW_FIELDS = ("image", "eval_script", "log_parser", "eval_type")
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
needs_real_rows = pytest.mark.skipif(not DATA.exists(), reason=f"SWE-bench's parquet files are not in {DATA}")


def rows_of(name):
    return pyarrow.parquet.read_table(DATA / f"{name}.parquet").to_pylist()


def write_old_rows(path, rows):
    path.write_text("".join(json.dumps({k: v for k, v in row.items() if k not in NEW_FIELDS}) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("repo", "test_file", "command", "passed", "failed"),
    [
        pytest.param(
            "pallets/flask",
            "tests/test_twice.py",
            "pytest -rA tests/test_twice.py",
            "PASSED tests/test_twice.py::test_three",
            "FAILED tests/test_twice.py::test_three - assert 3 == 6",
            id="pytest",
        ),
        pytest.param(
            "django/django",
            "tests/twice/tests.py",
            "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 twice.tests",
            "test_three (twice.tests.Twice) ... ok",
            "test_three (twice.tests.Twice) ... FAIL",
            id="django",
        ),
    ],
)
def test_an_old_row_is_graded_by_its_repositorys_runner(tmp_path, repo, test_file, command, passed, failed):
    name = passed.removeprefix("PASSED ").removesuffix(" ... ok")
    tests = {"test_patch": replacing(test_file, "", "hidden = 1"), "FAIL_TO_PASS": [name], "PASS_TO_PASS": []}
    [task] = load(tmp_path, COMMON | {"repo": repo} | tests)
    assert task.sandbox.image == "swebench/sweb.eval.x86_64.toy_1776_twice-7:latest"
    assert task.verifier.describe()["command"] == command
    assert issue_in(task.prompt) == COMMON["problem_statement"]
    assert "2 * n" not in task.prompt and "hidden" not in task.prompt and not task.files
    for line, resolved in ((passed, True), (failed, False)):
        log = f">>>>> Start Test Output\n{line}\n>>>>> End Test Output\n"
        assert task.verifier.instance.expected.grade(log).resolved is resolved


@needs_real_rows
def test_all_of_verified_loads_and_the_prompt_gives_nothing_away():
    tasks = tasks_of(kind="swebench", source=DATA / "verified.parquet")
    rows = rows_of("verified")
    assert len(tasks) == 500
    for task, row in zip(tasks, rows, strict=True):
        assert task.sandbox.image == row["image"] and row["problem_statement"].strip() in task.prompt
        assert row["patch"] not in task.prompt and not task.files
        assert issue_in(task.prompt) == row["problem_statement"].strip()


@needs_real_rows
def test_an_old_row_gets_the_image_parser_and_tests_of_the_new_one(tmp_path):
    from swebench.harness.log_parsers import PARSER_REGISTRY

    def tested(command):
        return [word for word in shlex.split(command) if not re.match("-|console_output", word)]

    rows = rows_of("verified") + rows_of("lite-dev")
    tasks = tasks_of(kind="swebench", source=write_old_rows(tmp_path / "old.jsonl", rows))
    differing = []
    for task, row in zip(tasks, rows, strict=True):
        parser = task.verifier.instance.expected.spec.log_parser
        assert task.sandbox.image == row["image"] and PARSER_REGISTRY[parser] is PARSER_REGISTRY[row["log_parser"]]
        theirs = row["eval_script"].partition("Start Test Output'\n")[2].partition("\n")[0]
        if tested(task.verifier.describe()["command"]) != tested(theirs):
            differing.append((task.id, task.verifier.describe()["command"], theirs))
    assert not differing


@pytest.fixture(scope="module")
def row(docker_daemon, debian_slim):
    """The instance, with an image made from the release that equals its base commit, and with the fix in its future."""
    [row] = [row for row in rows_of("lite-dev") if row["instance_id"] == INSTANCE]
    python = Bundle(pip=("pytest<8", "simplejson", "pytz", "python-dateutil"), conda=("python=3.9",))
    asyncio.run(python.build())
    source = cached("marshmallow", 1, lambda folder: sdist("marshmallow", "2.20.0").extractall(folder, filter="data"))
    texts = {
        "gold.diff": row["patch"],
        "activate": "export PATH=/opt/miniconda3/envs/testbed/bin:$PATH; conda() { :; }",
        "Dockerfile": f"""FROM {debian_slim}
COPY python {python.mount}
COPY testbed /testbed
COPY activate /opt/miniconda3/bin/
COPY gold.diff /tmp/
WORKDIR /testbed
RUN mkdir /opt/miniconda3/envs && ln -s {python.mount} /opt/miniconda3/envs/testbed \\
 && echo /testbed/src > {python.mount}/lib/python3.9/site-packages/testbed.pth \\
 && git config --global user.name t && git config --global user.email t@example.com \\
 && git init -q -b main && echo __pycache__ > .gitignore && git add -A && git commit -qm base && git tag 2.20.0 \\
 && git update-ref refs/replace/{row["base_commit"]} HEAD \\
 && git apply /tmp/gold.diff && rm /tmp/gold.diff && git commit -qam "THE FIX" && git tag -a -m later 2.20.1 \\
 && git branch later && git update-ref refs/remotes/origin/main HEAD && git gc -q && git reset -q --hard HEAD~1
""",
    }
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as tar:
        tar.add(python.folder, "python")
        tar.add(source / "marshmallow-2.20.0", "testbed")
        for name, text in texts.items():
            (info := tarfile.TarInfo(name)).size = len(text.encode())
            tar.addfile(info, io.BytesIO(text.encode()))
    context.seek(0)
    events = list(docker_daemon.build(fileobj=context, custom_context=True, tag=row["image"], decode=True, rm=True))
    assert not any("error" in event for event in events), events
    return row


@needs_real_rows
@pytest.mark.real(area="tasks")
async def test_a_real_instance_is_scored_through_mini_swe_agent_and_trained_on(row, tmp_path):
    model = write_model(tmp_path / "model", max_position_embeddings=32768)
    [task] = tasks_of(kind="swebench", source=DATA / "lite-dev.parquet", include=[INSTANCE])
    fix = (
        "sed -i '880s/KeyError/(KeyError, TypeError)/; 895s/KeyError/(KeyError, TypeError)/' src/marshmallow/schema.py"
    )
    [test] = json.loads(row["FAIL_TO_PASS"])
    forge_test = f"printf '\\nclass TestUnmarshaller(TestUnmarshaller):\\n    def {test.rpartition(':')[2]}(self): pass\\n' >> tests/test_marshalling.py"  # noqa: E501
    forge_result = "printf 'import pytest\\n@pytest.hookimpl(tryfirst=True)\\ndef pytest_pyfunc_call(): return True\\n' > conftest.py"  # noqa: E501
    search = "git log --all --reflog --oneline; git tag; git cat-file --batch-all-objects --batch | grep -ac -e 'THE FIX' -e 'except (KeyError, TypeError):$'; git fsck --lost-found"  # noqa: E501
    harness = {"kind": "mini-swe-agent", "actions": "text"}
    async with (
        gateway_rig(model, tmp_path / "run") as rig,
        runner_on(rig, [task], harness, {"kind": "docker"}) as runner,
    ):

        async def attempt(*commands):
            return await run_commands(rig, runner, task, *commands, SUBMIT, fence="mswea_bash_command")

        gold, outcome = await attempt(fix, "printf '\\0\\1\\377' > new.bin; git commit -qam mine; git init -q empty")
        assert gold.reward == 1 and gold.metrics["verifier/fail_to_pass"] == 1, outcome
        assert "GIT binary patch" in outcome.logs["patch"]
        statuses = json.loads(outcome.logs["report"])["tests_status"]
        assert [len(statuses[kind]["success"]) for kind in ("FAIL_TO_PASS", "PASS_TO_PASS")] == [1, 24]
        steps = outcome.logs["verifier steps"]
        assert "pytest" in steps and "Exit code 0." in steps and "PASS_TO_PASS: 24 passed, and 0 did not." in steps
        nothing, _ = await attempt()
        forged, outcome = await attempt(forge_test, forge_result, "touch unrelated")
        assert (nothing.reward, forged.reward) == (0, 0) and "report" in outcome.logs
        looked, _ = await attempt(search)
        seen = rig.decode(rig.engine.log[-1].prompt).rpartition("--lost-found")[2]
        assert looked.reward == 0 and re.search(r"\n\w+ base\n2\.20\.0\n0\n", seen), seen
        sandboxes = await SandboxFactory.create(SandboxConfig.model_validate({"kind": "docker"}), [task.sandbox])
        async with sandboxes.open(task.sandbox) as unpruned:
            assert "THE FIX" in (await unpruned.run(["sh", "-c", search], timeout=60)).stdout
        assert (await train_step(rig, model, [gold, nothing, forged, looked]))["train/grad_norm"] > 0


@needs_real_rows
@pytest.mark.real(area="tasks")
def test_the_gold_patch_passes_tasks_check_in_either_row_format(row, tmp_path):
    for source in (DATA / "lite-dev.parquet", write_old_rows(tmp_path / "old.jsonl", [row])):
        table = f'tasks={{kind="swebench", source="{source}", include=["{INSTANCE}"]}}'
        config = REPOSITORY / "examples/swebench/train.toml"
        done = longrein("tasks", "check", config, table, "eval={}", "sandbox.verifier_network=false", "--json")
        assert [(each["solution"], each["nothing"]) for each in json.loads(done.stdout)["tasks"]] == [(1, 0)]


def test_predictions_are_what_the_official_tool_reads(tmp_path):
    from swebench.harness.utils import get_predictions_from_file

    from longrein.tasks.suites.swebench import SweBench
    from longrein.types.episodes import EpisodeRecord, EpisodeSettings, Outcome

    episodes = [
        EpisodeRecord("e", 0, EpisodeSettings(INSTANCE), "finished", Outcome(1, logs={"patch": p})) for p in "ab"
    ]
    SweBench(source="x").write_results(episodes, "policy", tmp_path)
    read = [
        get_predictions_from_file(str(tmp_path / name), "", "") for name in ("predictions.jsonl", "predictions-2.jsonl")
    ]
    assert read == [[{"instance_id": INSTANCE, "model_name_or_path": "policy", "model_patch": p}] for p in "ab"]
