"""`longrein replay`."""

from functools import partial

from longrein.cli.options import AsJson, ConfigFile, Overrides


def replay(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train on the episodes that another run stored, with no engine or sandbox."""
    from longrein.cli.training_output import follow_training
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.replay import ReplayConfig, replay

    settings = load_config(config, overrides or (), ReplayConfig)
    follow_training(partial(replay, settings), as_json=as_json)
