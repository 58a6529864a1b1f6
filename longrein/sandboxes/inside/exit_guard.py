"""Keeps the agent's code from ending a Python check with exit code 0 before the check is through.

A verifier's sandbox has this as `sitecustomize`. It runs on whatever Python the check does, so it keeps to old syntax.
A program that the agent wrote, run as a program, exits as it likes.
"""

import _socket
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

AGENT_FILES_ADDRESS = "\0longrein-agent-files"
"""Where the host serves the paths of the agent's Python files. In a file, the agent's code could change them."""
END_OF_LIST = b"\0\0"
_FOLDER = os.path.dirname(__file__)
_MESSAGE = "\nThe agent's code ended the check before it was through, so it has failed.\n"


def _agent_files() -> "set[str] | None":
    """Ask the host for the agent's files. Returns None if the answer was cut short."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(AGENT_FILES_ADDRESS)
        listing = b"".join(iter(lambda: connection.recv(65536), b""))
    finally:
        connection.close()
    if not listing.endswith(END_OF_LIST):
        return None
    return {os.fsdecode(path) for path in listing.split(b"\0") if path}


def _cuts_the_check_short(frame: "FrameType | None") -> bool:
    """Say whether an exit that this frame asks for comes from the agent's code, inside someone else's program."""
    agent_files = _agent_files()
    if agent_files is None:  # Something in the check has used up the sandbox's connections.
        return True
    program = getattr(sys.modules.get("__main__"), "__file__", None) or sys.argv[0]  # Gone at the exit.
    if os.path.realpath(program) in agent_files:
        return False
    is_check = program.endswith((".py", "/pytest", "/py.test"))
    if frame is None:  # It was registered to run at the exit, where it would hide the check's own code.
        return is_check
    files = []
    while frame is not None:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    is_importing = any("importlib._bootstrap" in file for file in files)
    return (is_check or is_importing) and not agent_files.isdisjoint(map(os.path.realpath, files))


def _guard_exits() -> None:
    import builtins
    import posix

    real_exit = posix._exit
    real_class = builtins.SystemExit
    process = os.getpid()  # A forked worker ends with `_exit`, and that says nothing of the check.

    class SystemExit(real_class):  # type: ignore[valid-type, misc]
        def __init__(self, *arguments: "Any") -> None:
            super().__init__(*arguments)
            self._is_early = _cuts_the_check_short(sys._getframe().f_back)

        def __getattribute__(self, name: str) -> "Any":
            value = super().__getattribute__(name)
            # Python itself, which has no frame, reads the code once nothing has caught the exception.
            if name == "code" and sys._getframe().f_back is None and self._is_early and not value:
                return _MESSAGE
            return value

    def exit_with_exception(code: "Any" = None) -> None:
        raise SystemExit() if code is None else SystemExit(code)

    def exit_at_once(status: int) -> None:
        if status % 256 == 0 and os.getpid() == process and _cuts_the_check_short(sys._getframe().f_back):
            os.write(2, _MESSAGE.encode())
            status = 1
        real_exit(status)

    SystemExit.__module__ = "builtins"
    SystemExit.__qualname__ = "SystemExit"
    vars(builtins)["SystemExit"] = SystemExit
    vars(sys)["exit"] = exit_with_exception
    vars(posix)["_exit"] = exit_at_once
    vars(os)["_exit"] = exit_at_once


def _run_image_sitecustomize() -> None:
    """Import the image's own `sitecustomize`, if it has one, since this module has taken its name."""
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    _guard_exits()
    _run_image_sitecustomize()
