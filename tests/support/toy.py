"""What a tiny random model can be trained on with no sandbox."""

import aiohttp


async def ask_once(task, base_url):
    request = {"messages": [{"role": "user", "content": task.prompt}], "max_tokens": 32}
    async with aiohttp.ClientSession() as session, session.post(f"{base_url}/chat/completions", json=request) as reply:
        reply.raise_for_status()
