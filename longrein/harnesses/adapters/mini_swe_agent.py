"""mini-swe-agent, whose one tool is bash."""

from typing import Literal

import yaml

from longrein.harnesses.adapters.adapter import Adapter
from longrein.harnesses.harness import FOLDER, Assignment, Launch
from longrein.sandboxes.bundles import Bundle


class MiniSweAgent(Adapter):
    version: str = "2.4.6"
    actions: Literal["tools", "text"] = "tools"
    """With "text", the model writes each command in a code block. That suits templates that ignore tools."""

    def bundle(self) -> Bundle:
        return Bundle(pip=(f"mini-swe-agent=={self.version}",))

    def plain_launch(self, assignment: Assignment) -> Launch:
        defaults, model = {"tools": ("mini", "litellm"), "text": ("mini_textbased", "litellm_textbased")}[self.actions]
        path, log = f"{FOLDER}/mini.yaml", f"{FOLDER}/trajectory.json"
        return Launch(
            [
                *("mini", "--yolo", "--exit-immediately", "--config", f"{defaults}.yaml", "--config", path),
                *("--model", f"openai/{assignment.model}", "--model-class", model, "--output", log),
            ],
            env={
                "OPENAI_API_BASE": assignment.base_url,
                "OPENAI_API_KEY": assignment.api_key,
                "MSWEA_CONFIGURED": "true",
                "MSWEA_COST_TRACKING": "ignore_errors",
                "MSWEA_GLOBAL_CONFIG_DIR": f"{FOLDER}/mini",
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
            files={path: yaml.safe_dump(self.settings({"run": {"task": assignment.prompt}}))},
            logs=[log],
        )
