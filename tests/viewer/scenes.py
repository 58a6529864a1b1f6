"""Episodes with all that the viewer can show, played through a real gateway."""

import json

from tests.support.gateway import user
from tests.support.writer import TOOLS

MARKUP = '<img src=x onerror="window.ran = 1"><script>window.ran = 1</script></div><b>bold</b>'
SYSTEM = {"role": "system", "content": "You fix bugs in the repository at /src. Use the tools."}
QUESTION = user("total([]) raises IndexError. It should give 0, as in 0 €.")
STEPS = [
    ("I should read the function first.", "cat cart.py", "def total(prices):\n    result = prices[0]\n    ..."),
    ("It starts from the first price.", "sed -i 's/prices\\[0\\]/0/' cart.py\npytest -q", f"3 passed\n{MARKUP}"),
]


async def finish(rig, episode, **outcome):
    status, answer = await rig.request("POST", f"/episodes/{episode['id']}/finish", outcome)
    assert status == 200, answer
    return episode["id"]


async def fix_a_bug(rig, reward=1.0, task="empty-cart", group="g"):
    """Two tool calls and an answer, with a weight update inside the second. Then a greedy call for a title."""
    episode = await rig.open(task=task, group=group)
    messages = [SYSTEM, QUESTION]

    async def update(exchange):
        rig.engine.version += len(exchange.output) == 5

    for number, (thought, command, output) in enumerate(STEPS):
        call = json.dumps({"name": "run", "arguments": {"command": command}})
        rig.replies.append(f"<think>\n{thought}\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
        rig.engine.before_token = update if number else None
        reply = (await rig.chat(episode, messages, tools=TOOLS))[1]["choices"][0]["message"]
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": output}]
    rig.engine.before_token = None
    rig.replies += ["An empty cart now totals 0.", "Fix the empty cart"]
    await rig.chat(episode, messages, tools=TOOLS)
    await rig.chat(episode, [user("Give this chat a title.")], temperature=0)
    logs = {"stdout": f"agent finished {MARKUP}", "verifier": "\x1b[32mtest_empty PASSED\x1b[0m"}
    return await finish(rig, episode, reward=reward, logs=logs, metrics={MARKUP: 1} if task == MARKUP else {})


async def write_a_file(rig, path, text, task, reward):
    """One tool call, whose JSON spells quotes and accents with escapes."""
    episode = await rig.open(task=task)
    call = json.dumps({"name": "run", "arguments": {"command": f'echo "{text}" > {path}'}})
    rig.replies.append(f"<tool_call>\n{call}\n</tool_call>")
    await rig.chat(episode, [user("Write it down.")], tools=TOOLS)
    return await finish(rig, episode, reward=reward)


async def confer(rig):
    """A writer and a critic take turns with a hosted guest. The weights change before the writer's second turn."""
    episode = await rig.open(task="essay")
    messages = [user("Write an essay.")]
    for model in ("writer", "critic", "guest", "writer"):
        rig.engine.version += model == "guest"
        status, answer = await rig.chat(episode, messages, model=model)
        assert status == 200, answer
        messages += [answer["choices"][0]["message"], user("Go on.")]
    return await finish(rig, episode, reward=0.5, policy_rewards={"critic": 0.25}, turn_rewards={0: 0.1 + 0.2})
