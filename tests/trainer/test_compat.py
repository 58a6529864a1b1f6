"""The patches to other libraries: each refuses a version that it does not know, and none outlives its cause."""

import importlib.util
import inspect
import re
import tomllib
from pathlib import Path

import pytest
import torch

from longrein.trainer.backends import compat
from longrein.types.errors import LongreinError
from tests.support.commands import REPOSITORY

FUNCTIONS = [function for _, function in inspect.getmembers(compat, inspect.isfunction)]
PATCHES = [patch for patch in FUNCTIONS if patch.__module__ == compat.__name__ and not patch.__name__.startswith("_")]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.__name__)
def test_a_patch_refuses_a_version_that_it_does_not_know(patch, monkeypatch):
    monkeypatch.setattr(compat, "version", lambda _: "99.0")
    with pytest.raises(LongreinError, match=r"does not know its version 99\.0\. Install '"):
        patch()


def test_a_pre_release_counts_as_its_release(monkeypatch):
    calls = []
    monkeypatch.setattr(compat, "version", lambda _: "2.13.0a0+nv26.1")
    assert hasattr(torch._C._dynamo.eval_frame, "_set_lru_cache")
    monkeypatch.setattr(torch._C._dynamo.eval_frame, "_set_lru_cache", calls.append)
    compat.keep_compiled_graphs_in_order()
    assert calls == [False]


def test_the_megatron_extra_installs_only_versions_that_are_patched():
    extra = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]["megatron"]
    assert "megatron-core" + compat.PATCHED_VERSIONS["megatron-core"] in extra


@pytest.mark.parametrize(
    ("package", "files", "cause"),
    [
        ("megatron", "core/optimizer/__init__.py", r"all_gather_object"),
        ("megatron", "core/distributed/param_and_grad_buffer.py", r"torch\.cuda\.current_device\(\)"),
    ],
)
def test_the_cause_of_a_patch_is_still_in_its_library(package, files, cause):
    folders = importlib.util.find_spec(package).submodule_search_locations
    assert any(re.search(cause, path.read_text()) for folder in folders for path in Path(folder).glob(files))
