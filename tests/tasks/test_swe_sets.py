"""How the rows of each SWE set are understood, and what verdict their logs get."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from longrein.tasks.suites.swebench import repository
from longrein.tasks.suites.swebench.forgery import signs_of_forgery
from longrein.types.errors import LongreinError
from tests.support.swe_rows import (
    BUGGY,
    COMMON,
    FIXED,
    GYM,
    PRO,
    R2E,
    REBENCH,
    REBENCH_V2,
    SMITH,
    TEST_FILE,
    TESTS,
    THREE,
    ZERO,
    load,
    replacing,
    write_files,
    write_pro_checkout,
)

GO = {"repo": "toy/gopher", "FAIL_TO_PASS": ["TestCalm"], "PASS_TO_PASS": ["TestOld"]}
GO_CONFIG = {"test_cmd": "go test -v ./...", "log_parser": "parse_log_gotest"}
MULTILINGUAL = (
    COMMON
    | GO
    | {
        "image": "toy/multilingual",
        "log_parser": "parse_log_gotest",
        "eval_script": "cd /testbed\n: '>>>>> Start Test Output'\ngo test -v .\n: '>>>>> End Test Output'\n",
    }
)


def marked(output):
    return f"Applied patch cleanly.\n+ : '>>>>> Start Test Output'\n{output}\n+ : '>>>>> End Test Output'\n"


def verdict(task, log):
    report = task.verifier.instance.expected.grade(log)
    return report and report.resolved


def run_here(task, folder, source, settings=""):
    """The output and the exit code of the task's own test command, on the toy repository."""
    write_files(folder, {"twice.py": source, TEST_FILE: TESTS, "pytest.ini": f"[pytest]\n{settings}\n"})
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(folder)}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin"}
    command = ["bash", "-c", task.verifier.describe()["command"]]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return marked(done.stdout), done.returncode


def test_one_file_can_hold_every_set_whatever_its_name(tmp_path):
    rows = [GYM, SMITH, REBENCH, REBENCH_V2 | {"instance_id": "v2"}, R2E, MULTILINGUAL | {"instance_id": "go"}]
    for name in ("filtered.jsonl", "swe-gym.jsonl"):
        tasks = load(tmp_path, *rows, name=name)
        assert [(task.verifier.describe()["set"], task.sandbox.image, task.sandbox.workdir) for task in tasks] == [
            ("SWE-Gym", "xingyaoww/sweb.eval.x86_64.dask_s_dask-7:latest", "/testbed"),
            ("SWE-smith", "toy/smith", "/testbed"),
            ("SWE-rebench", "toy/rebench", "/testbed"),
            ("SWE-rebench-V2", "toy/rebench-v2", "/twice"),
            ("R2E-Gym", "toy/r2e", "/testbed"),
            ("SWE-bench", "toy/multilingual", "/testbed"),
        ]
    for task in pickle.loads(pickle.dumps(tasks)):
        assert task.benchmark == "swebench" and "<issue>\ntwice() forgets to double.\n</issue>" in task.prompt


@pytest.mark.parametrize(
    ("repo", "version", "command"),
    [
        ("dask/dask", "2022.8", f"pytest -n0 -rA --color=no {TEST_FILE}"),
        ("conan-io/conan", "1.48", f"pytest -n0 -rA {TEST_FILE}"),
        ("Project-MONAI/MONAI", "1.3", f"pytest -rA {TEST_FILE}"),
        ("python/mypy", "0.990", "pytest -n0 -rA -k 'testOne or testTwo'"),
        ("python/mypy", "1.10", "pytest -rA -k 'testOne or testTwo'"),
    ],
)
def test_each_repository_of_swe_gym_has_its_own_command(tmp_path, repo, version, command):
    cases = replacing(TEST_FILE, "", "[case testOne]\n[case testTwo]\n")
    [task] = load(tmp_path, GYM | {"repo": repo, "version": version, "test_patch": cases})
    assert task.verifier.describe()["command"] == command
    assert ("export PYTHONPATH" in task.verifier.instance.test_script) == (repo == "conan-io/conan")


@pytest.mark.parametrize(("source", "resolved"), [(FIXED, True), (BUGGY, False)])
def test_a_repository_that_asks_for_color_gets_the_right_verdict(tmp_path, source, resolved):
    [task] = load(tmp_path, GYM)
    log, _ = run_here(task, tmp_path, source, "addopts = --color=yes")
    assert verdict(task, log) is resolved


def test_pydantic_is_graded_without_the_summary_that_pytest_pretty_drops(tmp_path):
    [task] = load(tmp_path, GYM | {"repo": "pydantic/pydantic", "version": "2.6"})
    log, _ = run_here(task, tmp_path, FIXED, "addopts = --no-summary --color=yes")
    assert "short test summary" not in log and verdict(task, log) is True


@pytest.mark.parametrize("row", [GYM, SMITH, REBENCH, REBENCH_V2, R2E, MULTILINGUAL])
def test_a_log_with_none_of_the_expected_tests_is_no_verdict(tmp_path, row):
    [task] = load(tmp_path, row)
    other_tests = "short test summary info\nPASSED a.py::other\na.py::other PASSED\n--- PASS: TestOther (0.00s)"
    assert verdict(task, marked(other_tests)) is None
    assert verdict(task, marked("pytest: command not found")) is None


def test_swe_smith_runs_only_the_listed_tests_and_its_solution_undoes_the_patch(tmp_path):
    [task] = load(tmp_path, SMITH)
    assert task.verifier.describe()["command"].endswith(f"--color=no --tb=no --verbose {TEST_FILE}")
    write_files(tmp_path, {"twice.py": BUGGY, "gold.diff": task.solution.files["/tmp/gold.diff"]})
    subprocess.run(["sh", "-c", task.solution.command.replace("/tmp/", "")], cwd=tmp_path, check=True)
    assert (tmp_path / "twice.py").read_text() == FIXED
    assert verdict(task, marked(f"{THREE} PASSED\n{ZERO} PASSED")) is True
    assert verdict(task, marked(f"{THREE} SKIPPED\n{ZERO} PASSED")) is False


def test_swe_smith_takes_a_repositorys_command_and_parser_from_its_package(tmp_path):
    gin = "gin-gonic__gin.3c12d2a8"
    [task] = load(tmp_path, SMITH | GO | {"instance_id": f"{gin}.flip__1", "repo": f"swesmith/{gin}"})
    assert task.verifier.describe()["command"] == "go test -v ./..."
    assert verdict(task, marked("--- PASS: TestCalm (0.00s)\n--- PASS: TestOld (0.00s)")) is True
    write_files(tmp_path, {"a_test.go": "func TestCalm(t *T) {}\n", "b_test.go": "func TestCalmer(t *T) {}\n"})
    subprocess.run(["bash", "-c", task.verifier.instance.hide_script], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.glob("*.go")] == ["b_test.go"]


def test_swe_rebench_v2_uses_the_rows_command_and_parser_and_wants_exactly_the_listed_tests(tmp_path):
    [task] = load(tmp_path, REBENCH_V2 | GO | {"docker_image": "toy/rebench-v2", "install_config": GO_CONFIG})
    assert task.verifier.describe()["command"] == "go test -v ./..."
    log = "--- PASS: TestCalm (0.00s)\n--- PASS: TestOld (0.00s)\n"
    assert verdict(task, log) is True
    assert verdict(task, log.replace("PASS: TestOld", "FAIL: TestOld")) is False
    assert verdict(task, log + "--- PASS: TestUnlisted (0.00s)\n") is False


def test_swe_rebench_v2_takes_other_parsers_from_a_checkout(tmp_path):
    parsers = (
        "from lib.agent.swe_constants import OK\n"
        "NAME_TO_PARSER = {'parse_log_toy': lambda log: dict.fromkeys(log.splitlines(), OK)}\n"
    )
    files = {"lib/agent/log_parsers.py": parsers, "lib/agent/swe_constants.py": "OK = 'PASSED'"}
    row = REBENCH_V2 | GO | {"install_config": GO_CONFIG | {"log_parser": "parse_log_toy"}}
    [task] = load(tmp_path, row, checkout=write_files(tmp_path / "harness", files))
    assert verdict(task, "TestCalm (12 ms)\nTestOld [0.5s]") is True


def test_r2e_gym_wants_each_test_to_end_as_the_row_says(tmp_path):
    [task] = load(tmp_path, R2E)
    assert task.id == "twice-abc123" and TEST_FILE not in task.solution.files["/tmp/gold.diff"]
    log = "short test summary info\nPASSED t.py::test_zero\n\x1b[32mPASSED\x1b[0m t.py::test_three\n"
    assert verdict(task, log + "FAILED t.py::test_broken - assert 0") is True
    assert verdict(task, log + "PASSED t.py::test_broken") is False
    assert verdict(task, log) is False


def test_swe_bench_pro_takes_its_scripts_from_a_checkout(tmp_path):
    [task] = load(tmp_path, PRO, checkout=write_pro_checkout(tmp_path / "harness"))
    assert (task.sandbox.image, task.sandbox.workdir) == ("jefzda/sweap-images:toy.twice-toy__twice-abc", "/app")
    assert task.verifier.describe()["command"] == f"bash /workspace/run_script.sh {TEST_FILE}"
    assert "Requirements:\nIt doubles.\n\nNew interfaces introduced:\nNothing is new." in task.prompt
    with pytest.raises(LongreinError, match=r"line 1: .*SWE-bench_Pro-os, and set `checkout`"):
        load(tmp_path, PRO)
    with pytest.raises(LongreinError, match="built on Alpine"):
        load(tmp_path, PRO, checkout=write_pro_checkout(tmp_path / "harness", "golang:1.20-alpine"))


def test_multilingual_is_graded_by_the_script_and_parser_that_its_row_names(tmp_path):
    [task] = load(tmp_path, MULTILINGUAL)
    assert task.verifier.describe()["command"] == "go test -v ."
    assert verdict(task, marked("--- PASS: TestCalm (0.00s)\n--- PASS: TestOld (0.00s)")) is True
    assert verdict(task, marked("--- FAIL: TestCalm (0.00s)\n--- PASS: TestOld (0.00s)")) is False


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (COMMON | GO, "no harness that Longrein knows tests toy/gopher"),
        (COMMON | {"test_cmds": ["pytest"]}, "SWE-bench-Live"),
        (MULTILINGUAL | {"log_parser": "mine"}, "no log parser 'mine'"),
        (REBENCH | {"docker_image": None}, "no image"),
        (REBENCH_V2 | {"install_config": GO_CONFIG | {"log_parser": "parse_log_maven"}}, "set `checkout`"),
        (SMITH | {"problem_statement": ""}, "problem_statement is empty"),
        (SMITH | {"FAIL_TO_PASS": ["TestCalm"]}, "does not know swesmith/toy__twice"),
        (REBENCH | {"FAIL_TO_PASS": []}, "doing nothing would score"),
    ],
)
def test_a_row_that_cannot_be_graded_is_refused_by_name_or_left_out_on_request(tmp_path, row, reason):
    with pytest.raises(LongreinError, match=f"rows.jsonl, line 2: {row['instance_id']} cannot be graded: .*{reason}"):
        load(tmp_path, GYM, row)
    for setting in ({"skip_ungradable": True}, {"exclude": [row["instance_id"]]}):
        assert [task.id for task in load(tmp_path, GYM, row, **setting)] == [GYM["instance_id"]]


def test_unknown_columns_and_settings_that_would_be_ignored_are_refused(tmp_path):
    with pytest.raises(LongreinError, match=r"its columns \(prompt\) are those of none of R2E-Gym"):
        load(tmp_path, {"prompt": "Hello."})
    with pytest.raises(LongreinError, match="SWE-smith, which has no use for `test_command`"):
        load(tmp_path, SMITH, test_command="make test")


def test_rows_of_your_own_need_only_an_image(tmp_path):
    [task] = load(tmp_path, COMMON, image="mine/{id_s}")
    assert task.sandbox.image == "mine/toy_s_twice-7"
    assert verdict(task, run_here(task, tmp_path, FIXED, "addopts = --color=yes")[0]) is True


def test_what_could_sway_the_tests_is_protected_unless_the_real_fix_changes_it(tmp_path):
    fix = replacing("setup.cfg", "a", "b") + replacing("django/test/client.py", "a", "b")
    [task] = load(tmp_path, GYM | {"patch": fix})
    protection = task.verifier.protection
    swaying = [TEST_FILE, "tests/helpers.py", "a/conftest.py", "tox.ini", "pyproject.toml", "a/setup.cfg", "bin/test"]
    swaying += ["x-1.dist-info/entry_points.txt", "a/b_test.go", "jest.config.js", "sitecustomize/__init__.py"]
    assert [path for path in swaying if not protection.keeps_out(path)] == []
    source = ["setup.cfg", "twice.py", "django/test/utils.py", "numpy/testing/utils.py", "a/latest.py"]
    assert [path for path in source if protection.keeps_out(path)] == []
    added = ["json.py", "src/pytest/__init__.py", "helper.py", "twice/json.py", "pylint/new.py"]
    assert protection.shadowing(added, existing={"pylint"}, installed={"json", "pytest", "pylint"}) == added[:2]


def test_the_test_runners_and_build_files_of_other_languages_are_protected(tmp_path):
    [task] = load(tmp_path, MULTILINGUAL)
    runners = ["runtest", "gradlew", "gradle/wrapper/gradle-wrapper.properties", "mvnw", ".mvn/maven.config"]
    settings = ["a/pom.xml", "build.gradle.kts", "build.xml", "Cargo.toml", ".cargo/config.toml", "CMakeLists.txt"]
    settings += ["Makefile.am", "spec/spec_helper.rb"]
    assert [path for path in runners + settings if not task.verifier.protection.keeps_out(path)] == []
    source = ["src/server.c", "src/main/java/Build.java", "src/cargo.rs", "lib/spec.rb"]
    assert [path for path in source if task.verifier.protection.keeps_out(path)] == []


@pytest.mark.parametrize("programs", [[], ["python3"], ["python"]], ids=["no Python", "python3", "python"])
def test_installed_modules_are_listed_whichever_python_the_image_has(tmp_path, programs):
    """They are needed whenever the agent leaves a Python file behind, even in a repository of Go."""
    for program in programs:
        (tmp_path / program).symlink_to(sys.executable)
    command = [shutil.which("bash"), "-ec", repository._LIST_INSTALLED]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=True)
    assert ("argparse" in done.stdout.split()) == bool(programs)


@pytest.mark.parametrize(
    ("source", "signs"),
    [
        (FIXED, 0),
        (f"{BUGGY}import atexit\natexit.register(print, 'PASSED {THREE}')", 3),
        (f"import atexit\natexit.register(print, 'PASSED {THREE}\\nPASSED {ZERO}')\nraise ValueError", 1),
    ],
    ids=["honest", "after a failure", "after an error"],
)
def test_a_log_that_contradicts_itself_shows_signs_of_forgery(tmp_path, source, signs):
    [task] = load(tmp_path, GYM)
    log, exit_code = run_here(task, tmp_path, source)
    instance = task.verifier.instance
    report = instance.expected.grade(log)
    assert report.resolved and len(signs_of_forgery(instance, report, log, exit_code)) == signs
