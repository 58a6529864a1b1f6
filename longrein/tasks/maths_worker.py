"""The process that compares maths answers. It reads a JSON line for each, and writes one."""

import json
import logging
import re
import resource
import signal
import sys
from typing import Any

from math_verify import parse, verify

_MEMORY_BYTES = 2 * 2**30
_MARKED_ANSWER = re.compile(r"(?:####+(?=[^\n]*\s*\Z| *\$?-?[\d,.]*\d *\n)|\bAnswer\**:)([^\n]+)")
"""What GSM8K and DAPO ask for. Before the last line, `####` is a heading unless only a number follows."""
_NUMBER_OR_COMMAND = re.compile(r"[0-9\\]")
_NOT_A_FORMULA = re.compile(
    r"""(?<![\\A-Za-z{])[A-Za-z]{3,}  # A word.
      | \d\s+[A-Za-z]{2}                # A unit.
      | \d\s+\( | \)\s+\d               # A remark in brackets, or the letter of a choice.
      | [*`\#]{2}                       # Markdown.
      | [\u2600-\U0010ffff]             # Emoji, and the scripts and punctuation of East Asia.
    """,
    re.VERBOSE,
)


def final_answer(reply: str) -> list[Any]:
    """Parse a reply's final answer.

    math-verify prefers any formula in a reply to a bare number, so a marked answer is first taken out for it.
    """
    marked = list(_MARKED_ANSWER.finditer(reply))
    if marked and "\\boxed" not in reply[marked[-1].start() :]:
        answer = marked[-1][1].strip(" \t*").removesuffix(".")
        if _NUMBER_OR_COMMAND.search(answer) and not _NOT_A_FORMULA.search(answer):
            parsed = formula(answer)
            if parsed:
                return parsed
    return list(parse(reply, parsing_timeout=None))


def formula(text: str) -> list[Any]:
    """Parse a text that is one formula, with or without the marks that set it off."""
    latex = re.sub(r"(?<!\\)(\$|\\[()\[\]])", "", text)
    return list(parse(latex if "\\boxed" in latex else f"\\boxed{{{latex}}}", parsing_timeout=None))


def main() -> None:
    """Answer each `[expected, reply, seconds]` on standard input, until that closes."""
    logging.disable(logging.WARNING)  # It warns that its own time-outs are off.
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        expected, reply, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = final_answer(reply)
        right = verify(formula(expected), answer, timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        as_written = next((form for form in answer if isinstance(form, str)), "")
        print(json.dumps({"right": right, "answer": as_written[:1000]}), flush=True)


if __name__ == "__main__":
    main()
