"""aider, which edits files through listings in its replies."""

import json

import yaml
from typing_extensions import override

from longrein.harnesses.base import FOLDER, Assignment, Launch, SideCallRules
from longrein.harnesses.builtin.base import BuiltinHarness
from longrein.sandboxes.bundles import Bundle

_TURNED_OFF = (
    "check-update",
    "analytics",
    "show-model-warnings",
    "show-release-notes",
    "pretty",
    "detect-urls",
    "auto-commits",
    "dirty-commits",
    "gitignore",
)


class Aider(BuiltinHarness):
    """aider, which edits files through listings in its replies.

    `config` holds options of its `.aider.conf.yml`.
    """

    version: str = "0.86.2"
    """The version of `aider-chat` on PyPI."""
    side_calls: SideCallRules = [{"system": "one-line Git commit messages"}]
    """By default, the calls that write commit messages are not trained."""

    @override
    def bundle(self) -> Bundle:
        return Bundle(pip=(f"aider-chat=={self.version}",))

    @override
    def base_launch(self, assignment: Assignment) -> Launch:
        model = f"openai/{assignment.model}"
        limits = {"max_input_tokens": assignment.context_window, "max_output_tokens": assignment.max_tokens}
        message = assignment.prompt
        if message.startswith(("/", "!")):  # aider would run it as a command of its own.
            message = f" {message}"
        settings = dict.fromkeys(_TURNED_OFF, False) | {
            "model": model,
            "yes-always": True,
            "message-file": f"{FOLDER}/task.txt",
            "model-metadata-file": f"{FOLDER}/models.json",
            "chat-history-file": f"{FOLDER}/chat.md",
            "input-history-file": f"{FOLDER}/input.txt",
        }
        return Launch(
            command=["aider", "--config", f"{FOLDER}/aider.yaml"],
            env={
                "OPENAI_API_BASE": assignment.base_url,
                "OPENAI_API_KEY": assignment.api_key,
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
            files={
                f"{FOLDER}/aider.yaml": yaml.safe_dump(self.with_user_config(settings)),
                f"{FOLDER}/models.json": json.dumps({model: {**limits, "litellm_provider": "openai", "mode": "chat"}}),
                f"{FOLDER}/task.txt": message,
            },
            logs=[f"{FOLDER}/chat.md"],
        )
