"""One real run, which is watched and steered from outside."""

import json
import os
import shutil
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboardX.proto.event_pb2 import Event

from longrein.telemetry.catalog import declared
from longrein.telemetry.timeline import TimelineFile
from longrein.trajectories.reader import Trajectories
from tests.support.collector import collector
from tests.support.commands import in_background, longrein, read_lines
from tests.support.watched_run import with_gpus, write_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tiny_model, tmp_path_factory):
    config = write_config(folder := tmp_path_factory.mktemp("watched"), tiny_model)
    seen = SimpleNamespace(run=folder / "watched")

    def ask(command):
        return json.loads(longrein(command, seen.run, "--json").stdout)

    with collector() as traces:
        flags = [f"telemetry.otlp={traces.url}", "telemetry.tensorboard=true"]
        with in_background("train", config, *flags, log=folder / "log", env=with_gpus(folder)) as training:
            training.wait_for(r"step +3/")
            seen.running, seen.paused = ask("status"), ask("pause")
            seen.saved, seen.text = ask("checkpoint"), longrein("status", seen.run).stdout
            seen.checkpoints = [path.name for path in (seen.run / "checkpoints").iterdir()]
            time.sleep(1)
            seen.later = ask("status")
            url = seen.running["metrics_url"]
            seen.scraped = urllib.request.urlopen(url).read().decode()
            with pytest.raises(urllib.error.HTTPError) as seen.keyless:
                urllib.request.urlopen(url.replace("/metrics", "/stop"), b"")
            seen.other_key = longrein("stop", seen.run, env=os.environ | {"LONGREIN_ADMIN_KEY": "x"}, code=1).stderr
            killed = shutil.copytree(seen.run, folder / "killed")  # It names a port that another run has now.
            seen.wrong_run = longrein("stop", killed, code=1).stderr + longrein("status", killed).stdout
            seen.resumed = ask("resume")
            training.wait_for(rf"step +{seen.paused['step'] + 2}/")
            seen.stopped = ask("stop")
            seen.exit_code = training.process.wait(60)
    seen.spans, seen.lines = traces.spans, read_lines(seen.run / "metrics.jsonl")
    with Trajectories.in_folder(seen.run / "trajectories") as stored:
        seen.episodes = list(stored.episodes())
    return seen


def test_a_paused_run_takes_no_step_and_can_still_save(seen):
    assert [status["state"] for status in (seen.running, seen.paused, seen.later)] == ["running", "paused", "paused"]
    assert seen.paused["saved_step"] == 0 and seen.later["step"] == seen.paused["step"] == seen.saved["saved_step"]
    assert seen.checkpoints == [f"{seen.paused['step']:06}"] and seen.later["running"] == 0
    assert "paused (train" in seen.text and f"step {seen.paused['step']}" in seen.text and "reward" in seen.text


def test_a_stopped_run_ends_as_its_last_step_would(seen):
    last = seen.lines[-1]
    assert seen.exit_code == 0 and "eval/reward" in last and (seen.run / "model/config.json").exists()
    assert [seen.stopped[key] for key in ("state", "step", "saved_step")] == ["stopped", last["step"], last["step"]]
    assert "No run is live" in longrein("resume", seen.run, code=1).stderr


def test_orders_need_the_admin_key(seen):
    assert seen.keyless.value.code == 401 and "admin key" in seen.other_key and seen.resumed["state"] == "running"


def test_an_order_for_a_killed_run_does_not_reach_the_one_that_has_its_port(seen):
    assert "No run is live" in seen.wrong_run and "it was killed" in seen.wrong_run


def test_every_metric_is_declared_but_the_users_own(seen):
    assert {key for line in seen.lines for key in line if not declared(key)} == {
        "step",
        "train/verifier/letters",
        "eval/verifier/letters",
    }


def test_prometheus_gets_the_latest_line(seen):
    samples = [sample for family in text_string_to_metric_families(seen.scraped) for sample in family.samples]
    scraped = {(s.name, s.labels.get("key") or s.labels.get("n")): s.value for s in samples}
    line = seen.lines[seen.paused["step"]]
    assert {sample.labels["run"] for sample in samples} == {"watched"}
    assert scraped["longrein_train_reward", None] == line["train/reward"] and scraped["longrein_paused", None] == 1
    assert scraped["longrein_custom", "train/verifier/letters"] == line["train/verifier/letters"]
    assert scraped["longrein_eval_pass_at", "1"] == seen.lines[0]["eval/pass@1"]
    assert scraped["longrein_system_gpu_busy_share", "0"] == 0.75
    assert scraped["longrein_system_gpu_memory_share", "1"] == 0.1
    assert 0 < scraped["longrein_system_cpu_share", None] <= 1


def test_tensorboard_gets_every_step(seen):
    [file] = (seen.run / "tensorboard").iterdir()
    data = file.read_bytes()
    rewards = {}
    while data:  # A length and its checksum, then the event and its checksum.
        size = int.from_bytes(data[:8], "little")
        event = Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]
        if event.summary.value and (value := event.summary.value[0]).tag == "train/reward":
            rewards[event.step] = value.simple_value
    assert rewards == pytest.approx({line["step"]: line["train/reward"] for line in seen.lines[1:]})


def test_each_episode_is_one_connected_trace_with_the_users_spans(seen):
    scored = [episode for episode in seen.episodes if episode.status == "finished"]
    assert len(scored) > 30
    for episode in scored:
        spans = {span.id: span for span in seen.spans if span.trace == episode.id.zfill(32)}
        [root] = [span for span in spans.values() if not span.parent]
        assert sorted((spans[span.parent].name, span.name) for span in spans.values() if span.parent) == [
            *[("agent", "generation")] * 2,
            *[("agent", "look up")] * 2,
            ("agent", "tools"),
            *[("episode", name) for name in ("agent", "cleanup", "grading", "queue", "sandbox")],
            ("grading", "count"),
        ]
        assert all(root.started <= span.started <= span.ended <= root.ended for span in spans.values())
        wanted = {"run": "watched", "task": episode.settings.task, "reward": episode.outcome.reward, "turns": 2}
        assert {key: root.attributes[f"longrein.{key}"] for key in wanted} == wanted
        assert root.attributes["longrein.policy.version"] >= 0


def test_a_fault_is_counted_and_traced_with_its_stage(seen):
    assert [sum(line.get(key, 0) for line in seen.lines) for key in ("train/faults", "faults/verifier")] == [1, 1]
    [root] = [span for span in seen.spans if span.attributes.get("error.type") == "verifier"]
    assert root.error == "The judge is away." and "longrein.reward" not in root.attributes


def test_steps_and_updates_are_in_the_timeline_and_at_the_collector(seen):
    kept = TimelineFile(seen.run / "timeline.jsonl").read()
    steps = seen.lines[-1]["step"]
    assert [span.attributes["longrein.step"] for span in kept if span.name == "step"] == list(range(1, steps + 1))
    names = {"step", "wait", "train", "publish", "update", "evaluation", "checkpoint", "paused"}
    assert {span.name for span in kept} == names
    sent = {span.id: span for span in seen.spans}
    assert all(sent[span.id].trace == (span.parent or span.id).zfill(32) for span in kept)


def test_an_episodes_stages_add_up_to_its_time(seen):
    first = seen.lines[1]
    stages = ("sandbox", "queue", "generation", "tools", "grading", "cleanup")
    assert first["time/generation"] > first["time/grading"] > 0
    longest = max(e.ended - e.outcome.spans[0].started for e in seen.episodes if e.outcome.spans)
    assert sum(first[f"time/{stage}"] for stage in stages) <= longest


def test_explain_reads_it(seen):
    printed = longrein("explain", seen.run).stdout
    assert "generation" in printed and "the run." in printed and "cut short" in printed
