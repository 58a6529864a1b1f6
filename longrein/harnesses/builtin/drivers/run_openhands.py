"""A script that starts OpenHands as its SDK's own examples do. It runs in the sandbox, on the bundle's Python."""

import json
import sys
from pathlib import Path

from openhands.sdk import LLM, Conversation
from openhands.tools.preset.default import get_default_agent

prompt, settings = json.load(sys.stdin)
agent = get_default_agent(llm=LLM(**settings.pop("llm")), cli_mode=True)
conversation = Conversation(agent=agent, workspace=str(Path.cwd()), **settings.pop("conversation"))
if settings:
    sys.exit(f"harness.config has {', '.join(settings)}, and takes only the tables llm and conversation.")
conversation.send_message(prompt)
conversation.run()
