"""An agent on LangGraph, which calls chat completions at OPENAI_BASE_URL."""

import subprocess
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def bash(command: str) -> str:
    """Runs a shell command, and gives its output."""
    return subprocess.getoutput(command)


agent = create_agent(ChatOpenAI(model="policy"), [bash], system_prompt="Do the task in the shell.")
print(agent.invoke({"messages": [{"role": "user", "content": sys.stdin.read()}]})["messages"][-1].content)
