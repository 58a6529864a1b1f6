"""The least agent: it runs each bash block that the model writes, in its own output streams."""

import json
import os
import re
import subprocess
import sys
import urllib.request

url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
headers = {"x-api-key": os.environ["OPENAI_API_KEY"]}
messages = [{"role": "user", "content": "".join(sys.argv[1:]) or sys.stdin.read()}]
while True:
    reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps({"messages": messages}).encode(), headers))
    messages.append(json.load(reply)["choices"][0]["message"])
    if not (block := re.search(r"(?s)```bash\n(.*)\n```", messages[-1]["content"])):
        break
    messages.append({"role": "user", "content": f"exit {subprocess.run(['bash', '-c', block[1]]).returncode}"})
