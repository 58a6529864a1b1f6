"""Teaches a model to shout a sentence back. It is plain Tinker, and knows nothing of Longrein."""

import random

import tinker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12
BATCH = 4
WHO = ["the cat", "my aunt", "a pilot", "our dog"]
DOES = ["sings", "eats rice", "is late", "reads", "walks home"]

with tinker.ServiceClient() as service:
    trainer = service.create_lora_training_client(MODEL, rank=8, seed=0).result()
    tokenizer = trainer.get_tokenizer()
    rng = random.Random(0)

    def example() -> tinker.Datum:
        sentence = f"{rng.choice(WHO)} {rng.choice(DOES)}"
        chat = [{"role": "user", "content": sentence}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(f"{sentence.upper()}!{tokenizer.eos_token}")
        ids = prompt + reply
        weights = [0.0] * len(prompt) + [1 / len(reply) / BATCH] * len(reply)
        return tinker.Datum(tinker.ModelInput.from_ints(ids[:-1]), {"target_tokens": ids[1:], "weights": weights[1:]})

    for step in range(STEPS):
        output = trainer.forward_backward([example() for _ in range(BATCH)], "cross_entropy")
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-3)).result()
        print(f"step {step}: loss {output.result().metrics['loss:sum']:.3f}", flush=True)
    print(trainer.save_weights_for_sampler("shouting").result().path)
