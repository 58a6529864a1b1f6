"""An agent on smolagents, which calls chat completions at OPENAI_BASE_URL and demands a tool call each time."""

import subprocess
import sys

from smolagents import OpenAIServerModel, ToolCallingAgent, tool


@tool
def bash(command: str) -> str:
    """Runs a shell command, and gives its output.

    Args:
        command: What to run.
    """
    return subprocess.getoutput(command)


print(ToolCallingAgent(tools=[bash], model=OpenAIServerModel("policy")).run(sys.stdin.read()))
