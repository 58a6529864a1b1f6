"""From the reward files that a Harbor task's tests write to one reward, and a metric for each key."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from longrein.tasks.suites.harbor.folders import TaskFiles
from longrein.tasks.task import Score
from longrein.types.errors import LongreinError

_CODE = (".sh", ".py")
_KEY = r"""\\?["']([\w./ -]+)\\?["']\s*:"""
_LITERAL_WRITE = re.compile(
    rf"""(?P<literal>\{{(?:\s*{_KEY}\s*(?:\$\{{\w+\}}|[\w$.-]+)\s*,?)+\s*\}})"""
    r"""(?:["']\s*>\s*["']?|,\s*open\(["'])/logs/verifier/reward\.json"""
)
"""A flat object on its way to the file, as in `echo "{...}" > FILE` and `json.dump({...}, open(FILE, "w"))`."""


class NoReward(LongreinError):
    """The reward files hold no reward."""


class NoKeyChosen(NoReward):
    """reward.json has several keys, and nothing says which counts."""


@dataclass(frozen=True)
class RewardRule:
    """The rule that turns the keys of reward.json into one reward."""

    weights: Mapping[str, float]
    """The weight of each key, from `tasks.reward`. It is empty if that is not set."""

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest reward, if each key runs from 0 to 1."""
        if not self.weights:
            return 0.0, 1.0
        return self._weighted({key: float(weight < 0) for key, weight in self.weights.items()}), 1.0

    def score(self, json_file: str | None, text_file: str | None) -> Score:
        """Score the contents of reward.json and reward.txt. None stands for a file that was not written."""
        if json_file is None:
            if text_file is None:
                raise NoReward("The tests wrote neither /logs/verifier/reward.txt nor reward.json.")
            return Score(_parse_text(text_file))
        values = _parse_json(json_file)
        if values.keys() == {"reward"}:
            return Score(values["reward"])
        self.check_keys(values, has_text_file=text_file is not None)
        if self.weights:
            return Score(self._weighted(values), values)
        if "reward" in values:
            return Score(values["reward"], {key: value for key, value in values.items() if key != "reward"})
        if len(values) == 1:
            [reward] = values.values()
            return Score(reward, values)
        assert text_file is not None
        return Score(_parse_text(text_file), values)

    def check_keys(self, keys: Collection[str], *, has_text_file: bool) -> None:
        """Raise `NoReward` if a reward.json with these keys would give none."""
        listed = ", ".join(keys)
        missing = [key for key in self.weights if key not in keys]
        if missing:
            raise NoReward(f"tasks.reward names {', '.join(missing)}, and reward.json has only {listed}.")
        if self.weights or "reward" in keys or len(keys) == 1 or has_text_file:
            return
        weights = ", ".join(f"{json.dumps(key)} = 1" for key in keys)
        raise NoKeyChosen(
            f'reward.json has the keys {listed}, and none is "reward". Pick one, as in '
            f"tasks.reward = {json.dumps(next(iter(keys)))}, or weight them, as in tasks.reward = {{{weights}}}."
        )

    def static_problem(self, tests: TaskFiles) -> str | None:
        """Return why these tests can give no reward, if their code shows that without being run."""
        problem = None
        for keys in _literal_keys(tests):
            if keys == ["reward"]:
                return None
            try:
                self.check_keys(keys, has_text_file=False)
            except NoReward as error:
                problem = str(error)
            else:
                return None
        return problem

    def _weighted(self, values: Mapping[str, float]) -> float:
        """As in a rubric, the sum is divided by that of the positive weights, so a negative weight is a penalty."""
        whole = sum(weight for weight in self.weights.values() if weight > 0)
        return sum(weight * values[key] for key, weight in self.weights.items()) / whole


def _parse_text(text: str) -> float:
    try:
        reward = float(text)
    except ValueError:
        reward = math.nan
    if not math.isfinite(reward):
        raise NoReward(f"reward.txt must hold one finite number, and holds {text[:200]!r}.")
    return reward


def _parse_json(text: str) -> dict[str, float]:
    problem = NoReward(f"reward.json must hold an object of finite numbers, and holds {text[:200]!r}.")
    try:
        values = json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise problem from error
    if not isinstance(values, dict) or not values:
        raise problem
    if not all(isinstance(value, float | bool) and math.isfinite(value) for value in values.values()):
        raise problem
    return {key: float(value) for key, value in values.items()}


def _literal_keys(tests: TaskFiles) -> list[list[str]]:
    """Return the keys of each literal that is written to reward.json, or none if a reward file has any other use."""
    key_lists = []
    for name in tests:
        if not name.endswith(_CODE):
            continue
        for line in tests[name].decode(errors="replace").splitlines():
            if line.lstrip().startswith("#") or not re.search(r"reward\.(json|txt)", line):
                continue
            write = _LITERAL_WRITE.search(line)
            if write is None or "reward.txt" in line:
                return []
            key_lists.append(re.findall(_KEY, write["literal"]))
    return key_lists
