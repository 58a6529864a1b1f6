"""The Python API, in a real kernel whose event loop is running."""

import asyncio
from contextlib import asynccontextmanager

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

import longrein
from longrein.trajectories.reader import Trajectories
from tests.support.commands import REPOSITORY, read_lines
from tests.support.gateway import until

NOTEBOOK = REPOSITORY / "examples/notebook.ipynb"


class Kernel:
    def __init__(self, client):
        self.client = client
        self.cells = {cell.id: cell.source for cell in client.nb.cells if cell.cell_type == "code"}

    async def run(self, source):
        """Gives what the cell shows."""
        self.client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        await self.client.async_execute_cell(cell, len(self.client.nb.cells) - 1)
        return "".join(each.get("text") or each["data"]["text/plain"] for each in cell.outputs)

    @property
    def children(self):
        return psutil.Process(self.client.km.provisioner.pid).children(recursive=True)


@asynccontextmanager
async def kernel_in(folder):
    client = NotebookClient(nbformat.read(NOTEBOOK, 4), resources={"metadata": {"path": str(folder)}})
    async with client.async_setup_kernel():
        yield Kernel(client)


@pytest.mark.slow
async def test_the_example_runs_and_goes_on_after_an_interruption(tiny_model, tmp_path):
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)
    async with kernel_in(tmp_path) as kernel:
        cells = kernel.cells
        run = tmp_path / "runs/notebook"
        await kernel.run(f"{cells.pop('settings')}\nmodel, steps = {str(tiny_model)!r}, 1000")
        await kernel.run(cells.pop("task"))
        training = asyncio.create_task(kernel.run(cells["train"]))
        await until(lambda: training.done() or any(run.glob("checkpoints/0*")), 300)
        assert len(kernel.children) >= 2, await training
        await kernel.client.km.interrupt_kernel()
        with pytest.raises(CellExecutionError, match=r"(?s)The same call resumes from step \d.*KeyboardInterrupt"):
            await training
        assert kernel.children == []

        saved = max(int(path.name) for path in run.glob("checkpoints/0*"))
        await kernel.run(f"steps = {(steps := saved + 1)}")
        shown = {name: await kernel.run(source) for name, source in cells.items()}
        assert kernel.children == []
    assert f"Resuming from step {saved}" in shown["train"] and f"step {steps}/{steps}  reward" in shown["train"]
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == list(range(steps + 1))
    with Trajectories.in_folder(tmp_path / "runs/notebook-chat/trajectories") as stored:
        [episode] = stored.episodes()
        assert episode.outcome.reward == float("7" in shown["chat"]) and len(stored.tree(episode.id).turns) == 1


@pytest.mark.real(area="telemetry")
async def test_the_example_as_it_stands_raises_the_reward(tmp_path):
    async with kernel_in(tmp_path) as kernel:
        for source in kernel.cells.values():
            print(await kernel.run(source))
        again = await kernel.run('longrein.evaluate(config, f"model={trained.model}").metrics["eval/reward"]')
    first, *_, last = read_lines(tmp_path / "runs/notebook/metrics.jsonl")
    assert last["eval/reward"] > first["eval/reward"] + 0.1
    assert float(again.split()[-1]) == pytest.approx(last["eval/reward"], abs=0.1)


async def test_a_mistake_is_one_error_inside_a_running_loop(tmp_path):
    config = {"run_dir": tmp_path / "run", "model": tmp_path / "absent"}
    for call, words in (
        (lambda: longrein.train(config, "rollout.group_sise=2"), "Did you mean 'group_size'"),
        (lambda: longrein.train(config), "Training needs tasks"),
        (lambda: longrein.train(config, {"steps": 2}), "is not an override"),
        (lambda: longrein.evaluate(config | {"harness": {"kind": lambda: 0}}), "at the top level"),
        (lambda: longrein.evaluate(tmp_path / "absent.toml"), "Cannot read the config file"),
        (lambda: longrein.serve(config["model"], run_dir=config["run_dir"]), "does not exist"),
    ):
        with pytest.raises(longrein.LongreinError, match=words):
            call()
    assert list(config) == ["run_dir", "model"] and not any(tmp_path.iterdir())


def test_a_file_that_was_edited_between_calls_is_read_again(tmp_path):
    config = {"run_dir": tmp_path, "model": "any", "tasks": {"kind": f"{tmp_path}/mine.py:Mine"}}
    for words in ("first", "and then second"):
        lines = ["import longrein", "class Mine(longrein.TaskSuite):", "    def load(self):"]
        (tmp_path / "mine.py").write_text("\n".join([*lines, f"        raise longrein.LongreinError({words!r})"]))
        with pytest.raises(longrein.LongreinError, match=words):
            longrein.evaluate(config)
