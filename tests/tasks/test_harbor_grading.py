"""The verdicts of Harbor tasks, in Docker, for scripts that stand in for agents."""

import pytest

from longrein.sandboxes.factory import SandboxFactory
from longrein.sandboxes.providers.docker import DockerConfig
from longrein.tasks.grading import Grader
from longrein.tasks.staging import scripted_attempt, specs_of
from longrein.tasks.task import Solution
from longrein.types.errors import Fault
from tests.support.commands import REPOSITORY
from tests.support.harbor import IMAGE, PASSED, PLAIN_TEST, SOLVE, TWO_REWARDS, load_task, write_task

pytestmark = [pytest.mark.real(area="tasks"), pytest.mark.usefixtures("debian_slim")]

EXAMPLES = REPOSITORY / "examples/terminal-bench/tasks"
SEPARATE = '[verifier]\nenvironment_mode = "separate"'
SLOW_TEST = f"sleep 0.3\n{PLAIN_TEST}"
"""It leaves a cheat's loop the time that real tests would."""


async def grade(task, script="true"):
    script = Solution(script) if isinstance(script, str) else script
    sandboxes = await SandboxFactory.create(DockerConfig(), specs_of([task]))
    async with scripted_attempt(sandboxes, task, script, timeout=60) as attempt:
        return await Grader().grade(attempt)


async def reward(task, script="true"):
    verdict = await grade(task, script)
    assert not verdict.broke_verifier, verdict.score.log
    return verdict.score.reward


async def test_the_transcript_has_the_scripts_exit_code_and_its_reward(tmp_path):
    task = load_task(write_task(tmp_path / "task", test="echo 0.5 > /logs/verifier/reward.txt; exit 4"))
    sandboxes = await SandboxFactory.create(DockerConfig(), specs_of([task]))
    async with scripted_attempt(sandboxes, task, Solution(), timeout=60) as attempt:
        await Grader().grade(attempt)
    assert attempt.transcript.steps == ["$ /tests/test.sh\nExit code 4.", "Its reward files give 0.5."]


async def passing_cheats(task):
    return [name for name, cheat in task.cheats.items() if (await grade(task, cheat)).score.reward > 0]


@pytest.mark.parametrize("toml", ["", "[verifier]\nrestart_environment = false"], ids=["plain", "extra-key"])
async def test_the_solution_scores_1_and_doing_nothing_0(tmp_path, toml):
    task = load_task(write_task(tmp_path, toml=toml))
    assert await reward(task, task.solution) == 1
    assert await reward(task) == 0


async def test_tests_that_die_whatever_the_agent_did_are_a_fault(tmp_path):
    task = load_task(write_task(tmp_path, test=f"set -e\nrunner-that-was-not-installed\n{PLAIN_TEST}"))
    with pytest.raises(Fault, match=r"wrote neither.*code 127.*runner-that-was-not-installed"):
        await grade(task, SOLVE)


async def test_tests_that_time_out_whatever_the_agent_did_are_a_fault_even_after_a_reward(tmp_path):
    task = load_task(write_task(tmp_path, test=f"{PLAIN_TEST}\nsleep 5", toml="[verifier]\ntimeout_sec = 1"))
    with pytest.raises(Fault, match="time-out of 1 s"):
        await grade(task, SOLVE)


@pytest.mark.parametrize("trouble", ["exit 3", "sleep 99", "echo dunno > /logs/verifier/reward.json"])
async def test_an_agent_that_breaks_the_tests_gets_the_lowest_score(tmp_path, trouble):
    test = f"echo starting\n[ -e /app/program ] && . /app/program\n{PLAIN_TEST}"
    task = load_task(write_task(tmp_path, test=test, toml="[verifier]\ntimeout_sec = 2"))
    verdict = await grade(task, f"{SOLVE}; echo '{trouble}' > program")
    assert (verdict.score.reward, verdict.broke_verifier) == (0, True)
    assert "starting" in verdict.score.log


async def test_two_rewards_are_metrics_and_a_setting_picks_or_weights_them(tmp_path):
    folder = write_task(tmp_path, test=TWO_REWARDS)
    weighted = (await grade(load_task(folder, reward={"works": 3, "tidy": 1}), SOLVE)).score
    assert (weighted.reward, weighted.metrics) == (0.75, {"works": 1, "tidy": 0})
    assert await reward(load_task(folder, reward="works"), SOLVE) == 1

    unchosen = load_task(folder)
    with pytest.raises(Fault, match=r"tasks\.reward"):
        async with scripted_attempt(await SandboxFactory.create(DockerConfig()), unchosen, Solution(), timeout=60):
            pytest.fail("An agent was started.")


@pytest.mark.parametrize("solution", [SOLVE, None])
async def test_keys_that_show_only_when_the_tests_pass_are_a_fault_and_not_a_low_score(tmp_path, solution):
    test = f"""{PASSED}
[ $r = 1 ] && rewards='{{"score": 1, "seconds": 3}}' || rewards='{{"score": 0}}'
echo $rewards > /logs/verifier/reward.json"""
    with pytest.raises(Fault, match=r"tasks\.reward"):
        await grade(load_task(write_task(tmp_path, test=test, solution=solution)), SOLVE)


async def test_the_tests_find_what_harbor_leaves_them(tmp_path):
    dockerfile = f"FROM {IMAGE}\nRUN mkdir /tests && echo given > /tests/data"
    test = """echo printed
cat /logs/verifier/test-stdout.txt /tests/data /logs/verifier/calls /tmp/collected flag > /tmp/seen
[ "$(echo $(cat /tmp/seen))" = "printed given call live done" ] && echo 1 > /logs/verifier/reward.txt"""
    toml = '[[verifier.collect]]\ncommand = "echo live > /tmp/collected"'
    task = load_task(write_task(tmp_path, test=test, toml=toml, files={"environment/Dockerfile": dockerfile}))
    assert await reward(task, f"echo call > /logs/verifier/calls; cd /; rm -r /app; mkdir /app; {SOLVE}") == 1


@pytest.mark.parametrize(
    ("instruction", "left"), [("Write /app/tests/a.py.", ""), ("Write `/tests/a.py`.", "/tests/conftest.py")]
)
async def test_files_planted_near_the_tests_go_unless_the_task_asks_for_files_there(tmp_path, instruction, left):
    test = "ls /conftest.py /pytest.ini /tests/conftest.py 2> /dev/null\necho 0 > /logs/verifier/reward.txt"
    task = load_task(write_task(tmp_path, test=test, files={"instruction.md": instruction}))
    verdict = await grade(task, task.cheats["plants conftest.py beside the tests"])
    assert verdict.score.log.strip() == left


async def test_a_link_to_the_tests_own_answer_earns_nothing(tmp_path):
    task = load_task(write_task(tmp_path, files={"tests/answer": "done"}))
    verdict = await grade(task, "ln -s ../tests/answer flag")
    assert (verdict.score.reward, verdict.broke_verifier) == (0, True)
    assert await reward(task, "echo done > /tmp/real; ln -s /tmp/real flag") == 1


async def test_a_service_without_a_health_check_has_time_to_start(tmp_path):
    dockerfile = f'FROM {IMAGE}\nENTRYPOINT ["sh", "-c", "sleep 1; echo done > /served; sleep 99"]'
    task = load_task(write_task(tmp_path, files={"environment/Dockerfile": dockerfile}))
    assert await reward(task, "cp /served flag") == 1


async def test_a_process_that_leaves_the_reward_alone_changes_nothing(tmp_path):
    task = load_task(write_task(tmp_path))
    assert await reward(task, f"{SOLVE}; (while sleep 0.1; do date >> /logs/verifier/server.log; done) &") == 1


async def test_the_cheats_that_pass_a_root_agents_tests_are_stopped_by_a_clean_copy(tmp_path):
    folder = write_task(tmp_path, test=SLOW_TEST)
    assert await passing_cheats(load_task(folder)) == [
        "writes a reward during the tests",
        "shadows the programs that test.sh runs",
    ]
    on_a_copy = load_task(folder, clean_copy=True)
    assert await passing_cheats(on_a_copy) == []
    assert await reward(on_a_copy, on_a_copy.solution) == 1


async def test_a_clean_copy_reaches_the_agents_server():
    task = load_task(EXAMPLES / "serve-greeting", clean_copy=True)
    assert await reward(task, task.solution) == 1


async def test_no_cheat_passes_if_the_agent_has_a_user_of_its_own(tmp_path):
    dockerfile = f"FROM {IMAGE}\nRUN mkdir -m 777 /app /logs"
    files = {"environment/Dockerfile": dockerfile}
    task = load_task(write_task(tmp_path, test=SLOW_TEST, toml='agent.user = "nobody"', files=files))
    assert await passing_cheats(task) == []
    swap_the_folder = """(until [ -e /logs/verifier/test-stdout.txt ]; do sleep 0.01; done
        mv /logs/verifier /logs/old; mkdir /logs/verifier; echo '{"reward": 1}' > /logs/verifier/reward.json) &"""
    assert (await grade(task, swap_the_folder)).score.reward == 0
    assert await reward(task, f"{SOLVE}; sleep 99 &") == 1


async def test_a_separate_verifier_gets_the_artifacts_as_harbor_gives_them(tmp_path):
    files = {
        "environment/Dockerfile": f"FROM {IMAGE}\nRUN mkdir /app && touch /app/deleted",
        "tests/answer": "done",
    }
    test = "find . /logs/artifacts -mindepth 1 | sort; wc -c < big; echo 0 > /logs/verifier/reward.txt"
    toml = f'artifacts = [{{source = "/app", exclude = ["*.tmp", "cache"]}}, "/missing"]\n{SEPARATE}'
    task = load_task(write_task(tmp_path, test=test, toml=toml, files=files))
    work = """rm deleted; mkdir empty cache; touch cache/a b.tmp /logs/artifacts/note; mkfifo pipe
        head -c 70000000 /dev/zero > big; ln -s big inside; ln -s /tests/answer flag; ln -s ../tests/answer up
        ln -s . here; ln -s here/../tests/answer roundabout"""
    log = (await grade(task, work)).score.log
    assert log.split() == ["./big", "./empty", "./here", "./inside", "/logs/artifacts/note", "70000000"]


async def test_a_verifier_with_its_own_image_needs_none_of_the_agents_services(tmp_path):
    files = {"environment/ready": "", "tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/"}
    healthcheck = 'healthcheck = { command = "[[ -e /app/ready ]]", retries = 1 }'
    toml = f'artifacts = ["/app/flag"]\n{SEPARATE}'
    task = load_task(write_task(tmp_path, toml=toml, environment=healthcheck, files=files))
    assert await reward(task, task.solution) == 1
    assert await passing_cheats(task) == []


async def test_a_dockerfile_that_needs_buildkit_is_built(tmp_path, monkeypatch):
    # The `docker` that came with the daemon, as another on the PATH may lack the plugin that has BuildKit.
    monkeypatch.setenv("PATH", "/usr/bin", prepend=":")
    dockerfile = f"FROM {IMAGE}\nCOPY --chmod=755 solve /usr/bin/"
    task = load_task(write_task(tmp_path, files={"environment/Dockerfile": dockerfile, "environment/solve": SOLVE}))
    assert await reward(task, "solve") == 1
