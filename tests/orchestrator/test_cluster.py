"""The whole loop on a real Ray cluster of two nodes, with each kind of process killed in turn."""

import asyncio
import json
import signal
import time
from contextlib import suppress

import pytest

from longrein.sandboxes.bundles import RUNTIME
from longrein.trajectories.reader import Trajectories
from longrein.weights.store import WeightStore
from tests.support.cluster import RAY, processes_on, ray_cluster
from tests.support.commands import LONGREIN, longrein, read_lines, survivors
from tests.support.tiny_run import write_config

pytestmark = pytest.mark.real(area="cluster")
NODE = ["--num-cpus=3", '--resources={"trainer": 1, "engine": 1, "worker": 1}']
RESOURCES = "{trainer={trainer=1}, engine={engine=1}, worker={worker=1}}"
STOP = """import longrein


class Stop(longrein.Callback):
    def on_step(self, training):
        if (training.run_dir / "stop").exists():
            training.stop()
"""


class Watched:
    def __init__(self, training, run, nodes):
        self.training = training
        self.run = run
        self.nodes = nodes

    def logs(self):
        """The nodes' folders go with the cluster, so a failure has to quote them."""
        paths = [path for node in self.nodes for path in node.folder.glob("longrein-*/logs/**/*.log")]
        return "\n".join(f"{path}\n{path.read_text()[-3000:]}" for path in (self.training.log, *paths))

    @property
    def lines(self):
        with suppress(FileNotFoundError, ValueError):
            return read_lines(self.run / "metrics.jsonl")[1:]
        return []

    def until(self, condition, seconds=400):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.training.process.poll() is None and time.monotonic() < deadline, self.logs()
            time.sleep(0.2)
        return result

    def steps(self, count):
        wanted = len(self.lines) + count
        self.until(lambda: len(self.lines) >= wanted)


def finished_in(shards):
    with Trajectories(list(shards)) as stored:
        return {episode.id for episode in stored.episodes() if episode.status == "finished"}


def kill_with_episodes_in_hand(watched, node, name):
    """The controller is held until that node has finished episodes which are nowhere else. Gives their ids."""
    [victim] = watched.until(lambda: node.processes(name))
    held = set()
    while not held:
        watched.until(lambda: node.processes("agent.py"))
        watched.training.process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        held = finished_in(node.folder.glob("longrein-*/gateway-*/trajectories/*.sqlite"))
        held -= finished_in(watched.run.glob("trajectories/*.sqlite"))
        if held:
            victim.kill()
        watched.training.process.send_signal(signal.SIGCONT)
    watched.until(lambda: set(node.processes("ray::WorkerActor")) and set(node.processes(name)) - {victim})
    watched.steps(2)
    return held


def test_a_run_on_two_nodes_outlives_each_of_its_parts(tiny_model, sglang_env, tmp_path):
    asyncio.run(RUNTIME.build())
    with ray_cluster([NODE, NODE], sglang_env) as (head, other):
        run = head.folder / "run"  # The other node sees neither this, nor the config, tasks and verifier.
        (head.folder / "stop.py").write_text(STOP)
        command = [LONGREIN, "train", write_config(head.folder, tiny_model), "steps=1000"]
        command += [
            'engine={kind="sglang", replicas=2, args=["--sleep-on-idle"]}',
            "trainer={ranks=2, learning_rate=3e-4, checkpoint_every=4}",
        ]
        command += [f'cluster={{storage="file://{tmp_path}/storage", resources={RESOURCES}}}']
        command += [f'callbacks=[{{kind="{head.folder}/stop.py:Stop"}}]', "trainer.keep_snapshots=100"]
        with head.start(*command, log=tmp_path / "log") as training:
            watched = Watched(training, run, (head, other))
            watched.steps(2)
            for node in (head, other):
                for part in ("longrein.trainer", "cpu_launch.py", "ray::GatewayActor", "ray::WorkerActor", "agent.py"):
                    watched.until(lambda node=node, part=part: node.processes(part))

            other.processes("cpu_launch.py")[0].kill()
            watched.until(lambda: watched.lines[-1]["engine/serving"] == 1)
            watched.until(lambda: watched.lines[-1]["engine/serving"] == 2)
            assert not any(line["train/faults"] for line in watched.lines)

            held = kill_with_episodes_in_hand(watched, other, "ray::WorkerActor")
            held |= kill_with_episodes_in_hand(watched, other, "ray::GatewayActor")
            assert "goes back" not in training.log.read_text()

            watched.until(lambda: len(watched.lines) % 4 == 2)
            engines = processes_on((head, other), "cpu_launch.py")
            other.processes("longrein.trainer")[0].kill()
            back_at = int(training.wait_for(r"goes back to step (\d+)")[1])
            watched.until(lambda: len(watched.lines) == back_at)
            watched.steps(3)
            assert all(engine.is_running() for engine in engines)

            started = processes_on((head, other), "cpu_launch") + processes_on((head, other), "longrein.")
            (run / "stop").touch()
            assert training.process.wait(200) == 0, training.log.read_text()
        print(training.log.read_text())
        assert "Traceback" not in training.log.read_text() and not survivors(started)

        lines = watched.lines
        store = WeightStore(run / "weights")
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        assert all(line["weights/delta_bytes"] > 1000 and line["train/staleness_max"] <= 1 for line in lines)
        assert held <= finished_in(run.glob("trajectories/*.sqlite"))
        resumed, saved = (store.version(lines[index]["weights/version"]) for index in (back_at, back_at - 1))
        assert resumed.parent > saved.number and store.version(resumed.parent).checksum == saved.checksum
        assert lines[back_at]["train/logprob_gap_max"] < 1e-3 and lines[-1]["engine/serving"] == 2
        audit = json.loads(longrein("audit", run, "--json", "--sample", 400).stdout)
        print(audit)
        assert audit["max_logprob_difference"] < 1e-3 and max(audit["rescored_versions"]) > resumed.number
        assert len(list(tmp_path.glob("storage/*/checkpoints/*"))) == len(list(run.glob("checkpoints/0*")))


def test_a_ray_job_takes_over_a_run_from_one_machine_and_gives_it_back(tiny_model, tmp_path):
    asyncio.run(RUNTIME.build())
    command = ["train", write_config(tmp_path, tiny_model), "engine={}", "trainer={learning_rate=1e-2, lora={rank=4}}"]
    longrein(*command, "steps=2")
    with ray_cluster([["--num-cpus=3"]], jobs=True) as [head]:
        command_there = [*command, "steps=4", f"cluster.storage={tmp_path}/storage"]
        command_there += ["engine.colocate=true", "rollout.max_staleness=0", "trainer.profile_steps=[3]"]
        submit = [RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--", LONGREIN, *command_there]
        with head.start(*submit, log=tmp_path / "job.log") as job:
            assert job.process.wait(400) == 0, job.log.read_text()
        assert json.loads((tmp_path / "run/profiles/step-3-rank-0.json").read_text())["traceEvents"]
        for extra, words in (
            (["cluster.resources.engine.TPU=1"], "Add nodes"),
            (["harness.command=['nothing']"], "in a row"),
        ):
            failing = [*command, f"run_dir={head.folder}/{words}", f"cluster.storage={tmp_path}/storage", *extra]
            with head.start(LONGREIN, *failing, "cluster.place_timeout=5", log=tmp_path / "log") as refused:
                assert refused.process.wait(300) == 1 and words in refused.log.read_text(), refused.log.read_text()
                assert "Traceback" not in refused.log.read_text()
    assert "Resuming from step 4" in longrein(*command, "steps=5").stderr
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(6))
    longrein("audit", tmp_path / "run")
