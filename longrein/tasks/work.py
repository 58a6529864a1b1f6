"""The sandbox in which a command or a function grades: a clean one, which gets the agent's work and nothing else.

The agent's processes, home and environment stay behind, with whatever it did to the image's programs.
"""

import re
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from msgspec.structs import replace

from longrein.sandboxes.exit_guard import guard_exits
from longrein.sandboxes.sandbox import Sandbox, as_fault
from longrein.sandboxes.services import forward_ports
from longrein.sandboxes.trees import FileTree, TreeEntry, copy_tree, list_tree, remove, resolve
from longrein.tasks.planted import CheckInfo, PlantedFiles
from longrein.tasks.staging import staged
from longrein.tasks.task import Attempt, Task
from longrein.types.errors import Fault

_PATH_IN_TEXT = re.compile(r"(?<![A-Za-z0-9_/.:<~-])(~?(?:/[\w.@+-]*[\w@+-])+)")
_ASCII_PATH_IN_TEXT = re.compile(_PATH_IN_TEXT.pattern, re.ASCII)
"""The same, for languages that put no space between a path and the next word."""
_SYSTEM = re.compile(r"/(usr|s?bin|lib\w*|proc|sys|dev|opt/longrein|etc/(ld\.so|alternatives|python)[^/]*)(/|$)")
_KERNEL_FILES = re.compile(r"/+(proc|dev)(?!/null$)(/|$)")


@dataclass(frozen=True, kw_only=True)
class WorkRules:
    """What a verifier sees of an attempt. The fields of `VerifierConfig` with the same names explain these."""

    paths: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    live: bool = False
    in_place: bool = False

    def describe(self) -> dict[str, object]:
        """Return the rules that are set, for `longrein tasks show`."""
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True, kw_only=True)
class GradingSandbox:
    """The sandbox that a verifier grades in."""

    sandbox: Sandbox
    note: str = ""
    """A text for the verifier's log that says which changes were left out, and why."""


@asynccontextmanager
async def grading_sandbox(
    attempt: Attempt, rules: WorkRules, command: str = "", verifier_files: Collection[str] = ()
) -> AsyncIterator[GradingSandbox]:
    """Open a clean sandbox and copy the agent's work into it, or with `rules.in_place` yield the agent's own.

    `command` is what the verifier is about to run, and `verifier_files` are the paths that it is about to write.
    """
    agent = attempt.sandbox
    assert agent is not None and attempt.sandboxes is not None
    if not rules.live:
        await agent.end_processes()
    if rules.in_place:
        await agent.enter_phase("verifier")
        yield GradingSandbox(sandbox=agent)
        return
    async with AsyncExitStack() as stack:
        clean = await stack.enter_async_context(staged(attempt.sandboxes, attempt.task, agent.bundles))
        with as_fault("The verifier's sandbox cannot be read"):
            workdir, roots = await _roots(clean, attempt.task, rules)
            before = await list_tree(clean, roots)
        verifier_paths = frozenset(str(PurePosixPath(workdir, path)) for path in verifier_files)
        check = CheckInfo(
            workdir=workdir, command=command, verifier_paths=verifier_paths, prompt=attempt.task.prompt, keep=rules.keep
        )
        after = await list_tree(agent, roots)
        left_out = await _copy_work(agent, clean, check, before, after)
        if rules.live:
            await clean.end_processes()  # The set-up's own servers would hold the ports of the agent's.
            await forward_ports(agent, clean)
        await clean.enter_phase("verifier")
        yield GradingSandbox(sandbox=clean, note=_note(left_out))


async def _roots(clean: Sandbox, task: Task, rules: WorkRules) -> tuple[str, list[str]]:
    """Return the work folder, and every path that holds the agent's work."""
    home = clean.env.get("HOME", "/root")
    programs = [PurePosixPath(folder) for folder in clean.env["PATH"].split(":")]

    def absolute(path: str) -> str:
        return home + path[1:] if path.startswith("~") else path

    def may_be_work(path: str) -> bool:
        # A prompt also names programs and system folders, which the check must be able to trust.
        if _SYSTEM.match(path) or path in ("/etc", home):
            return False
        installations = [folder.parent for folder in programs if len(folder.parts) > 2]
        place = PurePosixPath(path)
        return not any(place.is_relative_to(folder) or folder.is_relative_to(place) for folder in installations)

    in_prompt = _PATH_IN_TEXT.findall(task.prompt) + _ASCII_PATH_IN_TEXT.findall(task.prompt)
    named = [path for path in map(absolute, in_prompt) if may_be_work(path)]
    given = [path for path in task.files if path.startswith("/")]
    resolved = await resolve(clean, [".", *map(absolute, rules.paths), *given, *named])
    workdir = resolved["."][0]
    if workdir == "/":
        raise Fault("The task's work folder is /, which cannot be copied. Give it another, or set in_place = true.")
    roots = {target for path, (target, _) in resolved.items() if path not in named or may_be_work(target)}
    outermost = [root for root in roots if roots.isdisjoint(map(str, PurePosixPath(root).parents))]
    return workdir, sorted(outermost)


async def _copy_work(
    agent: Sandbox, clean: Sandbox, check: CheckInfo, before: FileTree, after: FileTree
) -> dict[str, str]:
    """Make the clean sandbox's files like the agent's. Returns the changes that were left out, with the reasons."""
    if check.workdir not in after or after[check.workdir].kind != "folder":
        after[check.workdir] = before[check.workdir]
    changed = {path: entry for path, entry in after.items() if entry != before.get(path)}
    removed = before.keys() - after.keys()
    planted = await PlantedFiles(agent, clean, check, before, after).among([*changed, *removed])
    # A folder stays if something in it does.
    folders_to_keep = {str(folder) for path in planted if path in before for folder in PurePosixPath(path).parents}
    entries = {
        path: entry
        for path, entry in changed.items()
        if path not in planted and (entry.kind == "folder" or path not in folders_to_keep)
    }
    modules = [path for path in entries if path.endswith(".py")]
    if modules:
        await guard_exits(clean, modules)
    links = {path: new.target for path, new in entries.items() if new.target and not _was_there(path, new, before)}
    for path, left_out in planted.items():
        if left_out.stand_in and path not in before:
            entries[path] = _empty(left_out.stand_in, after[path])
    await copy_tree(agent, clean, entries, removed - planted.keys() - folders_to_keep)
    reasons = {path: left_out.reason for path, left_out in planted.items() if left_out.reason}
    return reasons | await _remove_answer_links(clean, check, links)


def _empty(kind: Literal["file", "folder"], planted: TreeEntry) -> TreeEntry:
    mode = 0o755 if kind == "folder" else 0o644
    return replace(planted, kind=kind, mode=mode, size=0, inode=None, target=None)


def _was_there(path: str, link: TreeEntry, before: FileTree) -> bool:
    return path in before and before[path].target == link.target


async def _remove_answer_links(clean: Sandbox, check: CheckInfo, links: dict[str, str]) -> dict[str, str]:
    """Remove the new links that would hand the check its own answer, and return them with the reason.

    Such a link leads to the verifier's files, or to what the verifier has yet to make.
    """
    if not links:
        return {}
    removed = {}
    for path, (target, exists) in (await resolve(clean, list(links))).items():
        leads_to_verifier = any(
            PurePosixPath(verifier_path).is_relative_to(target) for verifier_path in check.verifier_paths
        )
        leads_to_kernel = _KERNEL_FILES.match(target) or _KERNEL_FILES.match(links[path])
        if (leads_to_verifier or leads_to_kernel or not exists) and not check.keeps(path):
            removed[path] = "it is a link that could lead to the verifier's own answer"
    await remove(clean, removed)
    return removed


def _note(left_out: dict[str, str]) -> str:
    if not left_out:
        return ""
    lines = [f"  {path!r}: {reason}" for path, reason in sorted(left_out.items())[:20]]
    heading = "The verifier did not see these changes. If one is part of the task, name it in the verifier's `keep`."
    return "\n".join(["", heading, *lines, ""])
