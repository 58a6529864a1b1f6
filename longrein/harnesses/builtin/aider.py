"""aider, which edits files through listings in its replies."""

import json

import yaml

from longrein.harnesses.base import FOLDER, Assignment, Launch, Rules
from longrein.harnesses.builtin.base import BuiltinHarness
from longrein.sandboxes.bundles import Bundle


class Aider(BuiltinHarness):
    version: str = "0.86.2"
    side_calls: Rules = [{"system": "one-line Git commit messages"}]

    def bundle(self) -> Bundle:
        return Bundle(pip=(f"aider-chat=={self.version}",))

    def plain_launch(self, assignment: Assignment) -> Launch:
        model = f"openai/{assignment.model}"
        limits = {"max_input_tokens": assignment.context_window, "max_output_tokens": assignment.max_tokens}
        off = ("check-update", "analytics", "show-model-warnings", "show-release-notes", "pretty", "detect-urls")
        settings = dict.fromkeys((*off, "auto-commits", "dirty-commits", "gitignore"), False) | {
            "model": model,
            "yes-always": True,
            "message-file": f"{FOLDER}/task.txt",
            "model-metadata-file": f"{FOLDER}/models.json",
            "chat-history-file": f"{FOLDER}/chat.md",
            "input-history-file": f"{FOLDER}/input.txt",
        }
        return Launch(
            ["aider", "--config", f"{FOLDER}/aider.yaml"],
            env={
                "OPENAI_API_BASE": assignment.base_url,
                "OPENAI_API_KEY": assignment.api_key,
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
            files={
                f"{FOLDER}/aider.yaml": yaml.safe_dump(self.settings(settings)),
                f"{FOLDER}/models.json": json.dumps({model: {**limits, "litellm_provider": "openai", "mode": "chat"}}),
                # It would run a message that starts with one of these as a command of its own.
                f"{FOLDER}/task.txt": " " * assignment.prompt.startswith(("/", "!")) + assignment.prompt,
            },
            logs=[f"{FOLDER}/chat.md"],
        )
