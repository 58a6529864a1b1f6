from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.task_sets import tasks_of
from tests.support.commands import REPOSITORY, longrein_here


def test_the_starter_is_the_quickstart_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cd 'my run' && longrein train run.toml" in longrein_here("init", "my run").stdout
    paths = tmp_path / "my run/run.toml", REPOSITORY / "examples/quickstart.toml"
    starter, quickstart = (load_config(path, [], RunConfig) for path in paths)
    places = {"run_dir": True, "tasks": True, "eval": {"tasks"}, "harness": True}
    assert starter.model_dump(exclude=places) == quickstart.model_dump(exclude=places)
    assert tasks_of(starter) == tasks_of(quickstart) and starter.harness.command == quickstart.harness.command
    assert starter.harness.files[0].read_bytes() == quickstart.harness.files[0].read_bytes()
    paths[0].write_text("mine")
    assert "nothing was written" in longrein_here("init", "my run", code=1).stderr
    assert paths[0].read_text() == "mine"
