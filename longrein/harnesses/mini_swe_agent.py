"""mini-swe-agent, from PyPI."""

from typing import Any, Literal

import yaml

from longrein.harnesses.harness import FOLDER, Assignment, Harness, Launch
from longrein.sandboxes.bundles import Bundle


class MiniSweAgent(Harness):
    version: str = "2.4.6"
    actions: Literal["tools", "text"] = "tools"
    """With "text", the model writes each command in a code block. That suits templates that ignore tools."""
    config: dict[str, Any] = {}
    """mini-swe-agent's own settings, laid over its defaults."""

    def bundle(self) -> Bundle:
        return Bundle((f"mini-swe-agent=={self.version}",))

    def launch(self, assignment: Assignment) -> Launch:
        bundle, text = self.bundle(), self.actions == "text"
        command = [bundle.python, "-I", f"{bundle.mount}/bin/mini", "--yolo", "--exit-immediately"]
        command += ["--model", f"openai/{assignment.model}", "--output", f"{FOLDER}/trajectory.json"]
        command += ["--model-class", "litellm_textbased" if text else "litellm"]
        for config in (
            "mini_textbased.yaml" if text else "mini.yaml",
            f"{FOLDER}/user.yaml",
            f"{FOLDER}/task.yaml",
        ):
            command += ["--config", config]
        env = {
            "OPENAI_API_BASE": assignment.base_url,
            "OPENAI_API_KEY": assignment.api_key,
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "MSWEA_GLOBAL_CONFIG_DIR": FOLDER,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        # The task goes in a file because an argument holds at most 128 KiB.
        settings = {"user.yaml": self.config, "task.yaml": {"run": {"task": assignment.prompt}}}
        return Launch(command, env, {f"{FOLDER}/{name}": yaml.safe_dump(value) for name, value in settings.items()})
