"""The record of how an attempt was graded, which is stored among its episode's logs."""

from longrein.sandboxes.sandbox import CommandResult

STEPS_LOG = "verifier steps"
OUTPUT_LOG = "verifier"


class Transcript:
    """What a verifier ran or asked, in order, and how each step ended."""

    def __init__(self) -> None:
        self.steps: list[str] = []
        self.output = ""
        """What the verifier printed on its latest try, also if that gave no verdict."""

    def note(self, step: str) -> None:
        """Add a sentence about one step of the grading."""
        self.steps.append(step)

    def note_command(self, command: str, result: CommandResult) -> None:
        """Add a command that the verifier ran, and how it ended."""
        ending = f"Ended by its {result.limit} limit." if result.limit else f"Exit code {result.exit_code}."
        self.note(f"$ {command.strip()}\n{ending}")

    def as_logs(self) -> dict[str, str]:
        """Return the texts to store with the episode, by the names of their logs."""
        return {STEPS_LOG: "\n".join(self.steps), OUTPUT_LOG: self.output}
