"""A small OpenEnv server, which knows nothing of Longrein. It pays for words that have a given letter."""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Letters(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.letter = random.Random(seed).choice("aeiou")
        self.steps = 0
        return Heard(text=f"Name some words that have the letter {self.letter}.")

    def step(self, action, timeout_s=None, **kwargs):
        self.steps += 1
        words = action.message.lower().split() or [""]
        return Heard(text="More.", reward=sum(self.letter in word for word in words) / len(words), done=self.steps == 2)

    @property
    def state(self):
        return State()


uvicorn.run(
    create_fastapi_app(Letters, Say, Heard, max_concurrent_envs=8), port=int(sys.argv[1]) if sys.argv[1:] else 8001
)
