"""Reading the patches that rows hold, and writing the commands that apply them."""

import codecs
import re
from dataclasses import dataclass

_SECTION = re.compile(r"(?m)^(?=diff --git )")
_HEADER = re.compile(r'diff --git "?a/(.*?)"? "?b/(.*?)"?\r?\n')
_DATA_ENDINGS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


@dataclass(frozen=True, kw_only=True)
class FileChange:
    """What a patch does to one file. The two paths differ if it renames the file."""

    old_path: str
    path: str
    is_added: bool
    is_deleted: bool


def changes_in(patch: str) -> list[FileChange]:
    """Return the change to each file of a git patch."""
    changes = []
    for section in _SECTION.split(patch):
        header = _HEADER.match(section)
        if header:
            preamble = section.partition("\n@@")[0]
            changes.append(
                FileChange(
                    old_path=_unescaped(header[1]),
                    path=_unescaped(header[2]),
                    is_added="\nnew file mode" in preamble or "\n--- /dev/null" in preamble,
                    is_deleted="\ndeleted file mode" in preamble or "\n+++ /dev/null" in preamble,
                )
            )
    return changes


def paths_in(patch: str) -> list[str]:
    """Return every path that a patch touches, with both names of a renamed file."""
    return list(dict.fromkeys(path for change in changes_in(patch) for path in (change.old_path, change.path)))


def runnable_paths(changes: list[FileChange]) -> list[str]:
    """Return the files of a test patch that SWE-bench and its forks give to the test command."""
    return [change.path for change in changes if not change.path.endswith(_DATA_ENDINGS)]


def without_binary_stubs(patch: str) -> str:
    """Drop the sections that only say that two binary files differ, for which git refuses a whole patch."""
    return "".join(part for part in _SECTION.split(patch) if not re.search(r"(?m)^Binary files .* differ$", part))


def with_patch_on_stdin(command: str, patch: str) -> str:
    """Return a shell command that runs `command -` with the patch as its standard input."""
    return f"{command} - <<'END_OF_THE_PATCH'\n{patch}\nEND_OF_THE_PATCH"


def _unescaped(path: str) -> str:
    """Undo the octal escapes in which git writes a name that is not ASCII."""
    if "\\" not in path:
        return path
    return codecs.decode(path.encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
