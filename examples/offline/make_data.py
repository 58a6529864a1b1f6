"""Writes chats.jsonl and pairs.jsonl: shell chores with the right command, and with another chore's."""

import json
import random
from pathlib import Path

WORDS = "apple river stone cloud tiger piano garden rocket silver window forest candle bridge pepper marble ocean"
COMMANDS = {
    "Duplicate {a}.txt as {b}.txt.": "cp {a}.txt {b}.txt",
    "Call {a}.txt {b}.txt from now on.": "mv {a}.txt {b}.txt",
    "Throw away {a}.txt and {b}.txt.": "rm {a}.txt {b}.txt",
    "Start the blank files {a}.txt and {b}.txt.": "touch {a}.txt {b}.txt",
}

if __name__ == "__main__":
    rng = random.Random(0)
    chats = []
    pairs = []
    for chore in list(COMMANDS) * 30:
        names = dict(zip("ab", rng.sample(WORDS.split(), 2), strict=True))
        other = rng.choice([each for each in COMMANDS if each != chore])
        right, wrong = (f"```bash\n{COMMANDS[each].format(**names)}\n```" for each in (chore, other))
        chats.append({"prompt": chore.format(**names), "completion": right})
        pairs.append({"prompt": chore.format(**names), "chosen": right, "rejected": wrong})
    for name, rows in {"chats": chats, "pairs": pairs}.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
