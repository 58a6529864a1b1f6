"""KernelBench: write a faster version of a PyTorch module."""

import ast
import asyncio
import json
import shutil
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from longrein.core.errors import Fault, LongreinError, require_torch
from longrein.core.files import read_text
from longrein.sandboxes.sandbox import our_doing
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.rows import Row, Source, load_rows
from longrein.tasks.suite import TaskSuite
from longrein.tasks.task import Attempt, Score, Solution, Task

_PROMPT = """\
reference.py, shown below, defines the PyTorch module `Model`. Write answer.py, which defines `ModelNew`: a module \
with the same constructor and the same outputs that runs as fast as you can make it on the {device}. It is graded \
alone, so it cannot import reference.py or any other file of yours. It must leave its inputs as they are.

```python
{code}
```"""
_FAST_P = (0, 0.5, 1, 2)
_MOST_SPEEDUP = 10
_SCRIPTS = Path(__file__).with_name("scripts")
_TIMING = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


class KernelBench(TaskSuite):
    source: Source
    """A folder of problems, one problem, or a table with their `code` and `name`."""
    split: str | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    image: str | None = None
    """One whose `python3` has torch. Without it, the Python that runs Longrein is mounted."""
    trials: PositiveInt = 10
    """Each has new inputs, and is both checked and timed."""
    speed_weight: NonNegativeFloat = 0.3
    """A correct answer scores 1 and this much for each time that it is as fast as the reference, up to ten."""
    timeout: PositiveFloat = 600

    def load(self) -> list[Task]:
        if self.image is None:
            require_torch("KernelBench with no image")
        path = Path(self.source)
        if not (path.is_absolute() and (path.is_dir() or path.suffix == ".py")):
            return load_rows(self.source, self.split, self._from_row)
        tasks = []
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            name = str(file.relative_to(path).with_suffix("")) if path.is_dir() else file.stem
            try:
                tasks += (
                    [self._task(name, read_text(file, "problem"), {"folder": file.parent.name})]
                    if self.wants(name)
                    else []
                )
            except LongreinError as error:
                raise LongreinError(f"{file}: {error}") from error
        return tasks

    def _from_row(self, row: Row, number: int) -> Task:
        if not isinstance(code := row.pop("code", None), str):
            raise LongreinError("code: this key is required")
        level = f"level{row['level']}/" if "level" in row else ""
        return self._task(f"{level}{row.get('name', number)}", code, row)

    def _task(self, name: str, code: str, metadata: Row) -> Task:
        try:
            defined = {getattr(node, "name", None) for node in ast.parse(code).body}
        except SyntaxError as error:
            raise LongreinError(f"line {error.lineno} of the problem is not Python: {error.msg}") from error
        if missing := {"Model", "get_inputs", "get_init_inputs"} - defined:
            raise LongreinError(f"the problem does not define {', '.join(sorted(missing))}.")
        device = self.device if self.device != "auto" else "cuda" if shutil.which("nvidia-smi") else "cpu"
        python, spec = "python3", SandboxSpec(self.image, gpus=int(device == "cuda"))
        if self.image is None:
            python, mounts = sys.executable, tuple(dict.fromkeys(map(Path, (sys.base_prefix, sys.prefix))))
            spec = SandboxSpec(env={"PATH": str(Path(python).parent)}, gpus=spec.gpus, mounts=mounts)
        return Task(
            name,
            _PROMPT.format(device="GPU" if device == "cuda" else "CPU", code=code.strip()),
            _Measure(code, python, device, self),
            {"reference.py": code},
            metadata,
            spec,
            spec,
            solution=Solution(files={"answer.py": f"{code}\n\nModelNew = Model\n"}),
        )


@dataclass(frozen=True)
class _Measure:
    reference: str
    python: str
    device: str
    suite: KernelBench

    async def score(self, attempt: Attempt) -> Score:
        assert attempt.sandbox is not None
        answer = (await attempt.sandbox.collect(["answer.py"])).get("answer.py")
        await attempt.sandbox.end_processes()  # They could slow the reference down.
        verdict = await self._judge(attempt, answer.decode(errors="replace")) if answer else {"problem": "no answer.py"}
        speedup = float(verdict.get("speedup", 0))
        metrics = {f"fast_{p:g}": float(speedup > p) for p in _FAST_P} | ({"speedup": speedup} if speedup else {})
        reward = 1 + self.suite.speed_weight * min(speedup, _MOST_SPEEDUP) if speedup else 0
        return Score(
            reward, metrics, json.dumps(verdict), artifacts={"answer.py": (answer or b"").decode(errors="replace")}
        )

    async def _judge(self, attempt: Attempt, answer: str) -> dict[str, str]:
        job = {"reference": self.reference, "answer": answer, "device": self.device, "trials": self.suite.trials}
        # One at a time, or each would be timed against the others.
        async with _TIMING.setdefault(asyncio.get_running_loop(), asyncio.Lock()), attempt.fresh_sandbox() as sandbox:
            with our_doing("The judge cannot be put in its sandbox"):
                await sandbox.write(
                    {f"/tmp/judge/{path.name}": path.read_bytes() for path in _SCRIPTS.glob("kernel_*.py")}
                )
            command = [self.python, "/tmp/judge/kernel_judge.py"]
            result = await sandbox.run(command, stdin=json.dumps(job), timeout=self.suite.timeout, user="root")
        _, started, verdict = result.stdout.partition("the answer starts\n")
        if not started:
            raise Fault(f"The reference could not be measured: {result.output[-600:]}")
        return dict(json.loads(verdict)) if result.succeeded else {"problem": result.output[-2000:]}
