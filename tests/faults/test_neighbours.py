"""Two runs of one config share a machine, with its ports, its temporary folder and its Docker daemon."""

import pytest

from tests.support.commands import in_background, longrein, read_lines, survivors
from tests.support.real import IMAGE
from tests.support.tiny_run import write_config


@pytest.mark.real(area="faults")
@pytest.mark.parametrize("sandbox", ['{kind="bubblewrap"}', f'{{kind="docker", image="{IMAGE}"}}'])
def test_a_run_is_not_disturbed_as_another_starts_dies_and_resumes(sandbox, tiny_model, docker_daemon, tmp_path):
    command = ["train", write_config(tmp_path, tiny_model), f"sandbox={sandbox}", "steps=100000"]
    steady = tmp_path / "steady"
    other = tmp_path / "other"
    with in_background(*command, f"run_dir={steady}", log=tmp_path / "steady.log") as first:
        with in_background(*command, f"run_dir={other}", log=tmp_path / "other.log") as second:
            first.wait_for(r"step +1/")
            assert "Another command is using" in longrein(*command, f"run_dir={steady}", code=1).stderr
            second.wait_for(r"step +3/")
            second.process.kill()
            assert not survivors(second.descendants(), 20)
        taken = read_lines(steady / "metrics.jsonl")[-1]["step"]
        steps = read_lines(other / "metrics.jsonl")[-1]["step"] + 2
        assert "Resuming from step" in longrein(*command, f"run_dir={other}", f"steps={steps}").stderr
        longrein("stop", steady)
        assert first.process.wait(120) == 0
    assert read_lines(steady / "metrics.jsonl")[-1]["step"] > taken and not docker_daemon.containers(all=True)
    for run in (steady, other):
        assert not any(line.get("train/faults") for line in read_lines(run / "metrics.jsonl"))
        longrein("audit", run)
