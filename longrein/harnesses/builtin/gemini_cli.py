"""Google's Gemini CLI."""

import json

from typing_extensions import override

from longrein.harnesses.base import FOLDER, Assignment, Launch, SideCallRules
from longrein.harnesses.builtin.base import BuiltinHarness
from longrein.sandboxes.bundles import Bundle


class GeminiCli(BuiltinHarness):
    """Google's Gemini CLI.

    `config` is merged into its `settings.json`.
    """

    version: str = "0.72.0"
    """The version of `@google/gemini-cli` on npm."""
    side_calls: SideCallRules = [{"model": "^gemini-"}]
    """By default, its loop checks and other helpers are not trained. They name Google's models whatever it is told."""

    @override
    def bundle(self) -> Bundle:
        return Bundle(npm=(f"@google/gemini-cli@{self.version}",))

    @override
    def base_launch(self, assignment: Assignment) -> Launch:
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            # It takes every model to have 2**20 tokens, and compacts at this share of them.
            "model": {"compressionThreshold": min(0.5, (assignment.context_window - assignment.max_tokens) / 2**20)},
        }
        return Launch(
            command=["gemini", "--model", assignment.model, "--yolo"],
            env={
                "GOOGLE_GEMINI_BASE_URL": assignment.root_url,
                "GEMINI_API_KEY": assignment.api_key,
                "GEMINI_CLI_HOME": FOLDER,
                "GEMINI_CLI_TRUST_WORKSPACE": "true",
            },
            files={f"{FOLDER}/.gemini/settings.json": json.dumps(self.with_user_config(settings))},
            stdin=assignment.prompt,
            logs=[f"{FOLDER}/.gemini/tmp/*/chats/*.json*"],
        )
