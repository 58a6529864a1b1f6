"""Rewards sums that are right and brief. It is plain Tinker, and knows nothing of Longrein."""

import random
import re

import tinker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 10
GROUPS = 4
GROUP_SIZE = 8

with tinker.ServiceClient() as service:
    trainer = service.create_lora_training_client(MODEL, rank=8, seed=0).result()
    tokenizer = trainer.get_tokenizer()
    rng = random.Random(0)
    for step in range(STEPS):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        asked = []
        data = []
        rewards = []
        for _ in range(GROUPS):
            a = rng.randint(1, 5)
            b = rng.randint(1, 4)
            chat = [{"role": "user", "content": f"What is {a} + {b}?"}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            settings = tinker.SamplingParams(max_tokens=10, seed=rng.getrandbits(32))
            asked.append((prompt, a + b, sampler.sample(tinker.ModelInput.from_ints(prompt), GROUP_SIZE, settings)))
        for prompt, answer, future in asked:
            replies = future.result().sequences
            zeros = [0.0] * (len(prompt) - 1)
            numbers = [re.findall(r"\d+", tokenizer.decode(reply.tokens))[-1:] for reply in replies]
            group = [
                reply.stop_reason == "stop" and last == [str(answer)]
                for reply, last in zip(replies, numbers, strict=True)
            ]
            for reply, reward in zip(replies, group, strict=True):
                ids = prompt + reply.tokens
                advantages = [reward - sum(group) / GROUP_SIZE] * len(reply.tokens)
                inputs = {
                    "target_tokens": ids[1:],
                    "logprobs": zeros + reply.logprobs,
                    "advantages": zeros + advantages,
                }
                data.append(tinker.Datum(tinker.ModelInput.from_ints(ids[:-1]), inputs))
            rewards += group
        learned = trainer.forward_backward(data, "importance_sampling")
        stepped = trainer.optim_step(tinker.AdamParams(learning_rate=3e-4))
        learned.result(), stepped.result()
        print(f"step {step}: reward {sum(rewards) / len(rewards):.3f}", flush=True)
