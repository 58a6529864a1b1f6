"""Stands in for a deployed assistant, whose users like an answer that is right and short. Ends when training does."""

import asyncio
import contextlib
import random

import openai

import longrein

USERS = 8
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin", "Spain": "Madrid", "Egypt": "Cairo",
    "Russia": "Moscow", "China": "Beijing", "England": "London", "Greece": "Athens", "Ireland": "Dublin",
    "Austria": "Vienna", "Norway": "Oslo", "Peru": "Lima", "Cuba": "Havana", "Kenya": "Nairobi", "Poland": "Warsaw",
    "Portugal": "Lisbon", "Sweden": "Stockholm", "Thailand": "Bangkok", "Finland": "Helsinki", "Iraq": "Baghdad",
}  # fmt: skip


async def ask_once(client: openai.AsyncOpenAI) -> None:
    country, capital = random.choice(list(CAPITALS.items()))
    async with longrein.Episode(task=country) as episode:
        policy = client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        question = {"role": "user", "content": f"What is the capital of {country}?"}
        reply = await policy.chat.completions.create(model="policy", messages=[question])
    answer = reply.choices[0].message.content or ""
    await asyncio.sleep(random.random())  # The user reads it, and the reward comes later.
    await asyncio.to_thread(episode.finish, (capital in answer) * max(0, 1 - len(answer.split()) / 25))


async def user(client: openai.AsyncOpenAI) -> None:
    with contextlib.suppress(longrein.LongreinError, openai.APIError):
        while True:
            await ask_once(client)


async def main() -> None:
    client = openai.AsyncOpenAI(api_key="set for each episode", max_retries=0)
    await ask_once(client)
    await asyncio.gather(*(user(client) for _ in range(USERS)))
    print("The gateway has stopped.")


asyncio.run(main())
