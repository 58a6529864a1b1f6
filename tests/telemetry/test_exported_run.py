"""What a run in this process sends to a collector and writes down. `test_watched_run.py` does so with a real one."""

from longrein.telemetry.catalog import declared
from longrein.telemetry.timeline import TimelineFile
from longrein.trajectories.reader import Trajectories
from tests.support.collector import collector
from tests.support.commands import longrein_here, read_lines
from tests.support.fake_parts import FakeParts
from tests.support.watched_run import write_config


def test_a_run_exports_its_episodes_its_steps_and_its_fault(tiny_model, tmp_path, monkeypatch):
    FakeParts(monkeypatch)
    with collector() as traces:
        longrein_here("train", write_config(tmp_path, tiny_model), "steps=2", f"telemetry.otlp={traces.url}")
    run = tmp_path / "watched"

    lines = read_lines(run / "metrics.jsonl")
    undeclared = {key for line in lines for key in line if not declared(key)}
    assert undeclared == {"step", "train/verifier/letters", "eval/verifier/letters"}
    assert sum(line.get("faults/verifier", 0) for line in lines) == 1
    [failed] = [span for span in traces.spans if span.attributes.get("error.type") == "verifier"]
    assert failed.error == "The judge is away."

    with Trajectories.in_folder(run / "trajectories") as stored:
        scored = [episode for episode in stored.episodes() if episode.status == "finished"]
    assert len(scored) >= 12
    for episode in scored:
        spans = [span for span in traces.spans if span.trace == episode.id.zfill(32)]
        [root] = [span for span in spans if not span.parent]
        assert root.attributes["longrein.reward"] == episode.outcome.reward
        assert {span.name for span in spans} >= {"agent", "generation", "look up", "grading", "count"}

    steps = [span for span in TimelineFile(run / "timeline.jsonl").read() if span.name == "step"]
    assert [span.attributes["longrein.step"] for span in steps] == [1, 2]
    assert {span.id for span in steps} <= {span.id for span in traces.spans}
