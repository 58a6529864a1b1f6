"""`longrein reward`."""

from functools import partial

from longrein.cli.options import AsJson, ConfigFile, Overrides


def reward(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a reward model on pairs of a chosen and a rejected reply."""
    from longrein.cli.training_output import follow_training
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.supervised import SupervisedConfig, train_supervised

    settings = load_config(config, overrides or (), SupervisedConfig)
    follow_training(partial(train_supervised, "reward", settings), as_json=as_json)
