"""The prompt that tells an agent what to do about an issue."""

import re

_PROMPT = """\
The repository in {workdir} has the issue below. Change its source so that the issue is resolved. Changes to tests are \
not needed.

<issue>
{issue}
</issue>"""


def prompt_for(issue: str, workdir: str) -> str:
    """Return the prompt for an issue."""
    return _PROMPT.format(issue=issue.strip(), workdir=workdir)


def issue_in(prompt: str) -> str:
    """Return the issue in a prompt, for a harness that has its own words round it. Any other prompt stays whole."""
    match = re.fullmatch(_PROMPT.replace(".", r"\.").format(workdir=r"\S+", issue="(.*)"), prompt, re.DOTALL)
    return match[1] if match else prompt
