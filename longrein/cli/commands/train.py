"""`longrein train`."""

from functools import partial

from longrein.cli.options import AsJson, ConfigFile, Overrides


def train(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a model on an agent's episodes. Resumes if run_dir already holds this run."""
    from longrein.cli.training_output import follow_training
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.train import train
    from longrein.orchestrator.config import RunConfig

    settings = load_config(config, overrides or (), RunConfig)
    follow_training(partial(train, settings), as_json=as_json)
