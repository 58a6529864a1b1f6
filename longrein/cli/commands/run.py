"""`longrein run`."""

from typing import Annotated

import typer
from typer import Argument, Option

from longrein.telemetry.console import say


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any agent.")],
    gateway: Annotated[
        str | None, Option(metavar="URL", help="The gateway to call.", show_default="the one that serves under ./runs")
    ] = None,
    verify: Annotated[
        str | None, Option(metavar="SHELL", help="Runs afterwards. The reward is 1 if it exits with 0, or else 0.")
    ] = None,
    task: Annotated[str | None, Option(metavar="ID", help="A label for the episode.")] = None,
    group: Annotated[str | None, Option(metavar="ID", help="In online training, episodes to compare it with.")] = None,
) -> None:
    """Run a command as one episode, with its model calls going to a gateway. Exits as the command does."""
    from longrein.gateway.episode_handle import Episode
    from longrein.orchestrator.commands.run_command import reward_from, run_in_episode

    with Episode(gateway, task=task, group=group) as episode:
        code = run_in_episode(episode, command)
    if not episode.close():
        say(f"The command made no model call to {episode.gateway}, so episode {episode.id} is empty and is not scored.")
        if verify is not None and code == 0:
            code = 1
    elif verify is None:
        say(f"Episode {episode.id} is recorded. Its reward goes to {episode.gateway}/episodes/{episode.id}/finish")
    else:
        reward = reward_from(verify)
        episode.finish(reward)
        say(f"Episode {episode.id} is recorded, with the reward {reward:g}.")
    raise typer.Exit(code)
