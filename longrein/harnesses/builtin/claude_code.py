"""Anthropic's Claude Code."""

import json

from typing_extensions import override

from longrein.harnesses.base import FOLDER, Assignment, Launch
from longrein.harnesses.builtin.base import MODEL_TIMEOUT_SECONDS, BuiltinHarness
from longrein.sandboxes.bundles import Bundle


class ClaudeCode(BuiltinHarness):
    """Anthropic's Claude Code.

    `config` is its `settings.json`.
    """

    version: str = "2.1.358"
    """The version of `@anthropic-ai/claude-code` on npm."""

    @override
    def bundle(self) -> Bundle:
        return Bundle(npm=(f"@anthropic-ai/claude-code@{self.version}",))

    @override
    def base_launch(self, assignment: Assignment) -> Launch:
        home = f"{FOLDER}/claude"
        return Launch(
            command=["claude", "--print", "--model", assignment.model, "--dangerously-skip-permissions"],
            env={
                "ANTHROPIC_BASE_URL": assignment.root_url,
                "ANTHROPIC_API_KEY": assignment.api_key,
                "CLAUDE_CONFIG_DIR": home,
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(assignment.context_window),
                "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(assignment.max_tokens),
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
                "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(MODEL_TIMEOUT_SECONDS * 1000),
                "API_TIMEOUT_MS": str(MODEL_TIMEOUT_SECONDS * 1000),
                "IS_SANDBOX": "1",  # Or it refuses to skip permissions as root.
            },
            files={f"{home}/settings.json": json.dumps(self.config)},
            stdin=assignment.prompt,
            logs=[f"{home}/projects/**/*.jsonl"],
        )
