"""`longrein tinker` as a user starts it, and the little that its tests share."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import tinker

from longrein.models.files import ModelFiles
from tests.support.commands import Background, in_background
from tests.support.models import reference_model, with_adapter


@dataclass
class Server:
    model: str
    run: Path
    url: str
    process: Background

    @functools.cached_property
    def admin_key(self):
        return (self.run / "admin.key").read_text().strip()

    @property
    def env(self):
        """All that the SDK is told."""
        return {"TINKER_BASE_URL": self.url, "TINKER_API_KEY": f"tml-{self.admin_key}"}

    def folder(self, path):
        return self.run / "weights" / path.removeprefix("tinker://")

    def weights(self, path):
        return safetensors.torch.load_file(self.folder(path) / "adapter_model.safetensors")

    def reference(self, path):
        """The sampler, as transformers and peft compute it."""
        config = ModelFiles(self.folder(path)).read_json("adapter_config.json")
        return with_adapter(reference_model(self.model), config, self.weights(path))


@contextmanager
def tinker_server(model, run, *settings, env=None):
    arguments = ["tinker", "--model", model, "--port", "0", "--run-dir", run, *settings]
    run.parent.mkdir(exist_ok=True)
    with (
        in_background(*arguments, log=run.with_suffix(".log"), env=env) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        server = Server(str(model), run, process.wait_for(r"TINKER_BASE_URL=(\S+)", 900)[1], process)
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


def datum(ids, **inputs):
    return tinker.Datum(tinker.ModelInput.from_ints(ids[:-1]), {"target_tokens": ids[1:], **inputs})


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
