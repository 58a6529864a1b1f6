"""`longrein sft`."""

from functools import partial

from longrein.cli.options import AsJson, ConfigFile, Overrides


def sft(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Fine-tune a model on chats, or on exported episodes."""
    from longrein.cli.training_output import follow_training
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.supervised import SupervisedConfig, train_supervised

    settings = load_config(config, overrides or (), SupervisedConfig)
    follow_training(partial(train_supervised, "sft", settings), as_json=as_json)
