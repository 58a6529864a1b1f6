"""A text environment: find a hidden digit."""

import random
import re

from longrein import Step


class Guess:
    def __init__(self, seed: int) -> None:
        self.hidden = random.Random(seed).randint(1, 9)
        self.tries = 0

    def reset(self) -> str:
        return "I am thinking of a digit from 1 to 9. Guess it. Answer with only the digit."

    def step(self, text: str) -> Step:
        self.tries += 1
        if not (digit := re.search(r"\d", text)):
            return Step("Answer with a digit.", reward=-0.1, done=self.tries == 4)
        if int(digit[0]) == self.hidden:
            return Step(reward=1, done=True, metrics={"tries": self.tries})
        return Step("Higher." if int(digit[0]) < self.hidden else "Lower.", done=self.tries == 4)
