"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigFile = Annotated[Path, Argument(metavar="CONFIG.toml", help="The run's config.")]
RunDir = Annotated[Path, Argument(help="A run's folder.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[key=value]...", help="Such as rollout.group_size=4.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ModelOption = Annotated[str, Option(metavar="NAME_OR_DIR", help="A Hugging Face hub name or folder.")]
PolicyName = Annotated[str | None, Option(metavar="NAME", help="Only this one of the run's policies.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")]
