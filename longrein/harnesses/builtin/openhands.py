"""The default agent of the OpenHands SDK."""

import json

from pydantic import Field

from longrein.harnesses.base import FOLDER, Assignment, Launch
from longrein.harnesses.builtin.base import BuiltinHarness, driver
from longrein.sandboxes.bundles import Bundle


class OpenHands(BuiltinHarness):
    version: str = "1.58.2"
    args: list[str] = Field([], max_length=0)

    def bundle(self) -> Bundle:
        return Bundle(pip=(f"openhands-sdk=={self.version}", f"openhands-tools=={self.version}"), conda=("tmux",))

    def plain_launch(self, assignment: Assignment) -> Launch:
        llm = {
            "model": f"openai/{assignment.model}",
            "base_url": assignment.base_url,
            "api_key": assignment.api_key,
            "max_input_tokens": assignment.context_window,
            "max_output_tokens": assignment.max_tokens,
        }
        settings = self.settings({"llm": llm, "conversation": {"persistence_dir": f"{FOLDER}/openhands"}})
        command, files = driver("run_openhands.py")
        return Launch(
            command,
            env={"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENHANDS_SUPPRESS_BANNER": "1"},
            files=files,
            stdin=json.dumps([assignment.prompt, settings]),
            logs=[f"{FOLDER}/openhands/*/base_state.json"],
        )
