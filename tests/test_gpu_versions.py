"""The versions that the manual and the GPU image name are ones that the package accepts and that the tests use."""

import re
import tomllib

from packaging.requirements import Requirement

from tests.support.commands import REPOSITORY


def test_the_gpu_constraints_meet_the_packages_requirements():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    allowed = {wanted.name: wanted.specifier for wanted in map(Requirement, project["dependencies"] + extras)}
    pins = re.findall(r"(?m)^([\w-]+)==(\S+)$", (REPOSITORY / "constraints-gpu.txt").read_text())
    assert pins and [name for name, version in pins if version not in allowed[name]] == []


def test_the_gpu_image_has_the_engines_that_the_real_tests_run():
    dockerfile = (REPOSITORY / "Dockerfile.gpu").read_text()
    named = re.findall(r"ENGINE=(\w+)\s+(?:--build-arg|ARG) ENGINE_VERSION=(\S+)", dockerfile)
    assert {engine for engine, _ in named} == {"sglang", "vllm"}
    for engine, version in named:
        assert f"{engine}=={version}\n" in (REPOSITORY / f"tests/support/{engine}_cpu/requirements.txt").read_text()
