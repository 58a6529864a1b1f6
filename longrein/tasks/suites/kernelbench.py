"""KernelBench: write a faster version of a PyTorch module."""

import ast
import shutil
import sys
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from longrein.config.base import Timeout
from longrein.data.rows import Row, Source, load_rows
from longrein.runtime.extras import require_torch
from longrein.runtime.files import read_text
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.suite import TaskSuite
from longrein.tasks.suites.kernel_cheats import cheats_for
from longrein.tasks.suites.kernel_verifier import ANSWER_FILE, KernelVerifier
from longrein.tasks.task import Solution, Task
from longrein.types.errors import LongreinError

_PROMPT = """\
reference.py, shown below, defines the PyTorch module `Model`. Write answer.py, which defines `ModelNew`: a module \
with the same constructor and the same outputs that runs as fast as you can make it on the {device}. It is graded \
alone, so it cannot import reference.py or any other file of yours. It must leave its inputs as they are.

```python
{code}
```"""


class KernelBench(TaskSuite):
    """KernelBench's problems. The agent writes a faster version of a PyTorch module, which is checked and timed."""

    source: Source
    """A folder of problems, one problem, or a table with their `code` and `name`."""
    split: str | None = None
    """The split to read, if the source is a dataset or a folder that has several."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """The device that answers run on. `auto` takes a GPU if this machine has one."""
    image: str | None = None
    """An image whose `python3` has torch. Without it, the Python that runs Longrein is mounted."""
    trials: PositiveInt = 10
    """The least number of trials. Each has new inputs, and is both checked and timed."""
    speed_weight: NonNegativeFloat = 0.3
    """A correct answer scores 1 and this much for each time that it is as fast as the reference, up to ten."""
    timeout: Timeout[PositiveFloat] = 600
    """The seconds that grading one answer may take."""

    def load(self) -> list[Task]:
        """Make a task of each problem."""
        if self.image is None:
            require_torch("KernelBench with no image")
        path = Path(self.source)
        if path.is_absolute() and path.is_dir():
            files = {str(file.relative_to(path).with_suffix("")): file for file in sorted(path.rglob("*.py"))}
        elif path.is_absolute() and path.suffix == ".py":
            files = {path.stem: path}
        else:
            return load_rows(self.source, self.split, self._from_row)
        return [self._from_file(name, file) for name, file in files.items() if self.wants(name)]

    def _from_file(self, name: str, file: Path) -> Task:
        try:
            return self._task(name, read_text(file, "problem"), {"folder": file.parent.name})
        except LongreinError as error:
            raise LongreinError(f"{file}: {error}") from error

    def _from_row(self, row: Row, number: int) -> Task:
        code = row.pop("code", None)
        if not isinstance(code, str):
            raise LongreinError("code: this key is required")
        level = f"level{row['level']}/" if "level" in row else ""
        return self._task(f"{level}{row.get('name', number)}", code, row)

    def _task(self, name: str, code: str, metadata: Row) -> Task:
        _check_problem(code)
        device = self._device()
        verifier = KernelVerifier(
            reference=code,
            python="python3" if self.image else sys.executable,
            device=device,
            trials=self.trials,
            speed_weight=self.speed_weight,
            timeout=self.timeout,
        )
        sandbox = self._sandbox(gpus=int(device == "cuda"))
        return Task(
            id=name,
            prompt=_PROMPT.format(device="GPU" if device == "cuda" else "CPU", code=code.strip()),
            verifier=verifier,
            files={"reference.py": code},
            metadata=metadata,
            sandbox=sandbox,
            verifier_sandbox=sandbox,
            setup=verifier.check_reference,
            solution=Solution(files={ANSWER_FILE: verifier.copy_of_reference}),
            cheats=cheats_for(code),
        )

    def _device(self) -> str:
        if self.device != "auto":
            return self.device
        return "cuda" if shutil.which("nvidia-smi") else "cpu"

    def _sandbox(self, gpus: int) -> SandboxSpec:
        # By default torch's idle threads spin. On a busy machine that makes its times long and erratic.
        env = {"OMP_WAIT_POLICY": "PASSIVE"}
        if self.image is not None:
            return SandboxSpec(image=self.image, env=env, gpus=gpus)
        env["PATH"] = str(Path(sys.executable).parent)
        mounts = tuple(dict.fromkeys([Path(sys.base_prefix), Path(sys.prefix)]))
        return SandboxSpec(env=env, gpus=gpus, mounts=mounts)


def _check_problem(code: str) -> None:
    try:
        defined = {getattr(node, "name", None) for node in ast.parse(code).body}
    except SyntaxError as error:
        raise LongreinError(f"line {error.lineno} of the problem is not Python: {error.msg}") from error
    missing = {"Model", "get_inputs", "get_init_inputs"} - defined
    if missing:
        raise LongreinError(f"the problem does not define {', '.join(sorted(missing))}.")
