"""Writes train.jsonl and eval.jsonl: file chores in a shell. The two share no file name."""

import json
import random
from pathlib import Path

TRAIN_WORDS = """apple river stone cloud tiger piano garden rocket silver window forest candle bridge pepper
marble ocean button castle dragon engine feather guitar hammer island jacket kitten ladder magnet needle
orange pencil rabbit saddle tunnel violin wallet yellow anchor basket circle"""
EVAL_WORDS = """lemon desert mirror planet turtle carpet winter bottle copper donkey flower helmet jungle
monkey napkin pillow ribbon spider ticket valley walnut zebra"""
WORDINGS = {
    "copy": ["Copy {old} to {new}.", "Duplicate {old} as {new}.", "I want a copy of {old} named {new}."],
    "delete": ["Get rid of {old}.", "I no longer need {old}.", "Throw away {old}.", "Erase {old}."],
    "folder": ["I need a folder called {dir}.", "Set up a directory {dir}.", "Add a new folder: {dir}."],
    "empty": ["I need an empty file called {new}.", "Start a blank file {new}.", "Add an empty file: {new}."],
}


def or_fail(check: str, message: str) -> str:
    """A shell command that ends the verifier with the message, unless the check holds."""
    return f'{check} || {{ echo "{message}"; exit 1; }}'


def chore(kind: str, words: list[str], rng: random.Random) -> dict[str, object]:
    first, second, third = rng.sample(words, 3)
    old = f"{first}.txt"
    new = f"{second}.txt"
    other = f"{third}.txt"
    files = {old: f"{first}\n", other: f"{third}\n"}
    names, checks = {
        "copy": ([old, new, other], [or_fail(f"grep -qx {first} {old}", f"{old} was changed."), f"cmp {old} {new}"]),
        "delete": ([other], []),
        "folder": ([old, second, other], [or_fail(f"test -d {second}", f"{second} is not a folder.")]),
        "empty": ([old, new, other], [or_fail(f"test -f {new} -a ! -s {new}", f"{new} is not an empty file.")]),
    }[kind]
    expected = " ".join(sorted(names))
    has_only_those = or_fail(f'test "$found" = "{expected}"', f"Expected [{expected}], and found [$found].")
    solution = {"copy": f"cp {old} {new}", "delete": f"rm {old}", "folder": f"mkdir {second}", "empty": f"touch {new}"}
    return {
        "prompt": rng.choice(WORDINGS[kind]).format(old=old, new=new, dir=second),
        "files": files,
        # The chore is done, and nothing else in the folder was added or removed.
        "verifier": "; ".join(["found=$(LC_ALL=C ls -A | xargs)", has_only_those, *checks]),
        "solution": solution[kind],
    }


def write(name: str, words: str, count: int) -> None:
    rng = random.Random(name)
    kinds = list(WORDINGS)
    rows = [{"id": f"{name}-{i}", **chore(kinds[i % 4], words.split(), rng)} for i in range(count)]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write("train", TRAIN_WORDS, 160)
    write("eval", EVAL_WORDS, 80)
