"""`longrein eval`."""

import sys

import typer

from longrein.cli.options import AsJson, ConfigFile, Overrides
from longrein.cli.output import print_json, short
from longrein.cli.signals import run_interruptibly


def evaluate(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run the config's held-out tasks on its model, with no trainer. Exits with 1 if faults took any episodes."""
    from longrein.cli.display import showing
    from longrein.cli.reports import evaluation_text
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.evaluate import evaluate
    from longrein.orchestrator.config import RunConfig

    settings = load_config(config, overrides or (), RunConfig)
    with showing(sys.stderr) as handle:
        result = run_interruptibly(evaluate(settings, handle))
    if as_json:
        print_json({"run_dir": result.run_dir, "model": result.model, **result.metrics})
    else:
        print(evaluation_text(result.model, result.metrics))
        print(f"The episodes are in {short(result.run_dir)}")
    raise typer.Exit(1 if result.metrics["eval/faults"] else 0)
