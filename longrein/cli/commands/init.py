"""`longrein init`: the quickstart's files, to start from."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from longrein.types.errors import LongreinError

_STARTER = Path(__file__).parents[1] / "starter"
_FILES = ("run.toml", "agent.py", "train.jsonl", "eval.jsonl")


def init(folder: Annotated[Path, Argument(help="Where to write them.")] = Path()) -> None:
    """Write a commented config, a small agent and its tasks, ready to train."""
    for name in _FILES:
        path = folder / name
        if path.exists() or path.is_symlink():
            raise LongreinError(f"{path} is there already, so nothing was written. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes((_STARTER / name).read_bytes())
    except OSError as error:
        raise LongreinError(f"Cannot write to {folder}: {error.strerror}.") from error
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    print(f"Wrote {', '.join(_FILES)}. To train:\n  {enter}longrein train run.toml")
