"""Google's Gemini CLI."""

import json

from longrein.harnesses.base import FOLDER, Assignment, Launch, Rules
from longrein.harnesses.builtin.base import BuiltinHarness
from longrein.sandboxes.bundles import Bundle


class GeminiCli(BuiltinHarness):
    version: str = "0.72.0"
    side_calls: Rules = [{"model": "^gemini-"}]
    """Its loop checks and other helpers name Google's own models, whatever `--model` says."""

    def bundle(self) -> Bundle:
        return Bundle(npm=(f"@google/gemini-cli@{self.version}",))

    def plain_launch(self, assignment: Assignment) -> Launch:
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            # It takes every model to have 2**20 tokens, and compacts at this share of them.
            "model": {"compressionThreshold": min(0.5, (assignment.context_window - assignment.max_tokens) / 2**20)},
        }
        return Launch(
            ["gemini", "--model", assignment.model, "--yolo"],
            env={
                "GOOGLE_GEMINI_BASE_URL": assignment.root_url,
                "GEMINI_API_KEY": assignment.api_key,
                "GEMINI_CLI_HOME": FOLDER,
                "GEMINI_CLI_TRUST_WORKSPACE": "true",
            },
            files={f"{FOLDER}/.gemini/settings.json": json.dumps(self.settings(settings))},
            stdin=assignment.prompt,
            logs=[f"{FOLDER}/.gemini/tmp/*/chats/*.json*"],
        )
