"""An agent on openai-agents, which calls the Responses API at OPENAI_BASE_URL."""

import subprocess
import sys

from agents import Agent, Runner, function_tool


@function_tool
def bash(command: str) -> str:
    """Runs a shell command, and gives its output."""
    return subprocess.getoutput(command)


agent = Agent(name="worker", instructions="Do the task in the shell.", model="policy", tools=[bash])
print(Runner.run_sync(agent, sys.stdin.read(), max_turns=50).final_output)
