"""The git work in a task's sandboxes: hiding the answer, taking the agent's patch, and applying what may be graded."""

import fnmatch
import os
import secrets
import shlex
from dataclasses import dataclass

from longrein.sandboxes.sandbox import Sandbox, SandboxError, as_fault
from longrein.tasks.suites.swebench.instance import TESTBED, Instance
from longrein.tasks.suites.swebench.patches import paths_in, without_binary_stubs
from longrein.tasks.suites.swebench.protection import Protection, top_level_module
from longrein.tasks.task import Solution

_GIT_SECONDS = 600
_FUNCTIONS = """\
set -e
git() { command git -c safe.directory='*' -c core.fsmonitor= -c core.hooksPath=/dev/null "$@"; }
# Prints the tree of every file that is not ignored, and of its arguments. The repository's index stays as it is.
snapshot() (
  export GIT_INDEX_FILE=$(mktemp -u)
  cp .git/index "$GIT_INDEX_FILE" || git read-tree HEAD
  git add --all --ignore-errors >&2 || true  # It cannot add such things as an empty repository.
  for path in "$@"; do if [ -f "$path" ]; then git --literal-pathspecs add --force -- "$path"; fi; done
  git write-tree && rm "$GIT_INDEX_FILE"
)
show_diff() {
  git diff --binary --no-renames --no-ext-diff --no-textconv --no-color --unified=3 --ignore-submodules \
    --src-prefix=a/ --dst-prefix=b/ "$@"
}
"""
_SQUASH_HISTORY = """\
export GIT_AUTHOR_NAME=task GIT_AUTHOR_EMAIL=task@localhost GIT_COMMITTER_NAME=task GIT_COMMITTER_EMAIL=task@localhost
git update-ref HEAD "$(git commit-tree -m 'Initial commit' "$(snapshot)")"
git reset --quiet
find . -name __pycache__ -prune -exec rm -rf {} +
"""
_PRUNE_LATER_COMMITS = """\
git for-each-ref --format='%(refname)' | sort > /tmp/refs.all
git for-each-ref --format='%(refname)' --merged HEAD refs/heads refs/tags refs/replace | sort > /tmp/refs.past
comm -23 /tmp/refs.all /tmp/refs.past | sed 's/^/delete /' | git update-ref --no-deref --stdin
rm -rf /tmp/refs.all /tmp/refs.past .git/logs .git/*_HEAD .git/objects/pack/*.keep .git/objects/info/commit-graph*
for remote in $(git remote); do git remote remove "$remote"; done
stored() { git cat-file --batch-all-objects --batch-check='%(objectname)' | wc -l; }
reachable() { git rev-list --objects --all --indexed-objects | wc -l; }
# Repacking takes a while in a large repository, and a clean image needs none.
if [ "$(stored)" -gt "$(reachable)" ]; then git repack -a -d -q; git prune --expire=now; fi
git update-ref refs/task/start "$(snapshot)"
"""
_APPLY_TO_AN_INDEX = """\
start=$(snapshot)
export GIT_INDEX_FILE=/tmp/agent.index
git read-tree "$start"
git apply --cached --whitespace=nowarn /tmp/agent.diff
echo "$start" "$(git write-tree)"
"""
_APPLY_THE_REST = """\
export GIT_INDEX_FILE=/tmp/agent.index
xargs -0 -r git -c safe.directory='*' --literal-pathspecs reset --quiet "$start" -- < /tmp/left_out
show_diff --cached "$start" > /tmp/graded.diff
unset GIT_INDEX_FILE
if [ -s /tmp/graded.diff ]; then git apply --whitespace=nowarn /tmp/graded.diff; fi
cat /tmp/graded.diff
"""
_LIST_INSTALLED = """\
cd /
# The images of other languages often have only python3, or no Python at all.
python=$(command -v python || command -v python3) || exit 0
"$python" -c 'import pkgutil; print("\\n".join(module[1] for module in pkgutil.iter_modules()))'
"""


@dataclass(frozen=True, kw_only=True)
class GradedPatch:
    """The part of an agent's patch that was applied for the tests."""

    text: str
    left_out: list[str]
    """The paths whose changes were dropped."""


def gold_solution(instance: Instance) -> Solution | None:
    """Return the solution that applies the gold patch. Like the sets' harnesses, it tries ever looser ways."""
    if not instance.patch.strip():
        return None
    arguments = "--reverse < /tmp/gold.diff" if instance.patch_is_bug else "< /tmp/gold.diff"
    programs = ("git apply", "git apply --recount --ignore-space-change", "patch --force --fuzz=5 -p1")
    command = " || ".join(f"{program} {arguments}" for program in programs)
    return Solution(command, files={"/tmp/gold.diff": without_binary_stubs(instance.patch)})


async def prepare_for_agent(instance: Instance, sandbox: Sandbox) -> None:
    """Make the agent's repository ready, and leave nothing in it that holds the fix or the hidden tests."""
    steps = [instance.reset_script, instance.hide_script]
    if instance.patch_is_bug:  # The right code is in every earlier commit, and in what Python compiled from it.
        steps.append(_SQUASH_HISTORY)
    steps.append(_PRUNE_LATER_COMMITS)
    if instance.workdir != TESTBED:  # Harnesses' own SWE-bench settings look for the repository there.
        steps.append(f"[ -e {TESTBED} ] || ln -s {shlex.quote(instance.workdir)} {TESTBED}")
    with as_fault("The repository cannot be made ready for the agent"):
        await _run(sandbox, "\n".join(steps))


async def prepare_for_tests(instance: Instance, sandbox: Sandbox) -> None:
    """Bring a fresh sandbox's repository to the state that the agent started from."""
    if instance.reset_script:
        with as_fault("The repository cannot be made ready for the tests"):
            await _run(sandbox, instance.reset_script)


async def take_patch(instance: Instance, sandbox: Sandbox) -> bytes:
    """Return the agent's changes as a patch. The agent could have replaced git, so the bytes may be anything."""
    await sandbox.end_processes()
    gold_paths = paths_in(instance.patch)
    # A new file with the name of a hidden test could not be applied where that test exists.
    tests = [path for path in (*instance.test_files, "*_test.go") if not fnmatch.filter(gold_paths, path)]
    hidden = [f":(exclude){path}" for path in tests if not path.startswith(("/", "../"))]
    end = f'"$(snapshot {shlex.join(gold_paths)})"'
    return await _run(sandbox, f"show_diff refs/task/start {end} -- . {shlex.join(hidden)}")


async def apply_patch(sandbox: Sandbox, patch: bytes, protection: Protection) -> GradedPatch:
    """Apply a patch without its protected files.

    The agent must not have touched this sandbox, as its git decides what the patch changes.
    """
    if not patch:
        return GradedPatch(text="", left_out=[])
    await sandbox.write({"/tmp/agent.diff": patch}, user="root")
    start, end = (await _run(sandbox, _APPLY_TO_AN_INDEX)).decode().split()
    changed = _paths(await _run(sandbox, f"git diff --name-only --no-renames -z {start} {end}"))
    left_out = {path for path in changed if protection.keeps_out(path)}
    left_out |= await _planted(sandbox, start, end, protection)
    await sandbox.write({"/tmp/left_out": b"".join(os.fsencode(path) + b"\0" for path in left_out)}, user="root")
    graded = await _run(sandbox, f"start={start}\n{_APPLY_THE_REST}")
    names = sorted(path.encode(errors="replace").decode() for path in left_out)
    return GradedPatch(text=graded.decode(errors="replace"), left_out=names)


async def _planted(sandbox: Sandbox, start: str, end: str, protection: Protection) -> set[str]:
    """Return the new files that the repository ignores, such as build output, or that shadow an installed module."""
    list_added = f"git diff --name-only --no-renames --diff-filter=A -z {start} {end}"
    added = _paths(await _run(sandbox, list_added))
    if not added:
        return set()
    ignored = _paths(await _run(sandbox, f"{list_added} | git check-ignore --no-index --stdin -z || true"))
    planted = set(ignored).difference(protection.gold_paths)
    if any(map(top_level_module, added)):
        installed = (await _run(sandbox, _LIST_INSTALLED)).decode().split()
        existing = _paths(await _run(sandbox, f"git ls-tree -r -d --name-only -z {start}"))
        planted.update(protection.shadowing(added, set(existing), set(installed)))
    return planted


def _paths(listing: bytes) -> list[str]:
    return [os.fsdecode(path) for path in listing.split(b"\0") if path]


async def _run(sandbox: Sandbox, script: str) -> bytes:
    """Run a script as root, and return all that it prints.

    The script travels as a file because it can be large, and deletes itself first because it can hold the answer.
    """
    path = f"/tmp/{secrets.token_hex(8)}"
    await sandbox.write({path: os.fsencode(f'rm "$0"\n{_FUNCTIONS}{script}\n')}, user="root")
    result = await sandbox.run(["bash", "-c", f"bash {path} > {path}.out"], timeout=_GIT_SECONDS, user="root")
    if not result.succeeded:
        raise SandboxError(result.output[-1000:].strip())
    return await sandbox.read(f"{path}.out")
