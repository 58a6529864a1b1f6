"""mini-swe-agent, whose one tool is bash."""

from typing import Any, Literal

import yaml
from typing_extensions import override

from longrein.harnesses.base import FOLDER, Assignment, Launch
from longrein.harnesses.builtin.base import BuiltinHarness
from longrein.sandboxes.bundles import Bundle
from longrein.tasks.suites.swebench.prompt import issue_in

_MODEL_CLASSES = {"tools": "litellm", "text": "litellm_textbased"}
_GENERAL_SETTINGS = {"tools": "mini.yaml", "text": "mini_textbased.yaml"}
_SWEBENCH_SETTINGS = {"tools": "benchmarks/swebench.yaml", "text": "benchmarks/swebench_backticks.yaml"}
_EXEC_HERE = """\
#!/bin/sh
# Takes Docker's place: `exec -w FOLDER [-e NAME=VALUE]... CONTAINER COMMAND...` runs the command in this sandbox.
if [ "$1" != exec ]; then echo sandbox; exit; fi
cd -P "$3" || exit
shift 3
while [ "$1" = -e ]; do export "$2"; shift 2; done
shift
exec "$@" < /dev/null
"""
"""Its SWE-bench settings give commands to bash, in a container. Its local environment would give them to sh."""


class MiniSweAgent(BuiltinHarness):
    """mini-swe-agent, whose one tool is bash.

    `config` is merged into its YAML config. On SWE-bench tasks, it starts from its own settings for that benchmark.
    """

    version: str = "2.4.6"
    """The version of `mini-swe-agent` on PyPI."""
    actions: Literal["tools", "text"] = "tools"
    """With "text", the model writes each command in a code block. That suits templates that ignore tools."""

    @override
    def bundle(self) -> Bundle:
        return Bundle(pip=(f"mini-swe-agent=={self.version}",))

    @override
    def base_launch(self, assignment: Assignment) -> Launch:
        config_path = f"{FOLDER}/mini.yaml"
        log_path = f"{FOLDER}/trajectory.json"
        defaults = _GENERAL_SETTINGS[self.actions]
        settings: dict[str, Any] = {"run": {"task": assignment.prompt}}
        files = {}
        if assignment.benchmark == "swebench":
            defaults = _SWEBENCH_SETTINGS[self.actions]
            executable = f"{FOLDER}/exec-here"
            files[executable] = _EXEC_HERE
            settings = {
                "run": {"task": issue_in(assignment.prompt)},
                "environment": {"image": "sandbox", "executable": executable},
            }
        files[config_path] = yaml.safe_dump(self.with_user_config(settings))
        return Launch(
            command=[
                *("mini", "--yolo", "--exit-immediately", "--config", defaults, "--config", config_path),
                *("--model", f"openai/{assignment.model}", "--model-class", _MODEL_CLASSES[self.actions]),
                *("--output", log_path),
            ],
            env={
                "OPENAI_API_BASE": assignment.base_url,
                "OPENAI_API_KEY": assignment.api_key,
                "MSWEA_CONFIGURED": "true",
                "MSWEA_COST_TRACKING": "ignore_errors",
                "MSWEA_GLOBAL_CONFIG_DIR": f"{FOLDER}/mini",
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
            files=files,
            logs=[log_path],
        )
