"""The quickstart on TRL's `GRPOTrainer`. The arguments are a Longrein config, and `TrlSettings` as JSON.

The config gives the model, the tasks, the batch, the optimizer and the sandbox. TRL cannot call an agent that is a
program, so `Episode` has the agent's loop again.
"""

import asyncio
import json
import re
import runpy
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback
from transformers.generation import ContinuousBatchingConfig
from trl import GRPOConfig, GRPOTrainer

from benchmarks.peers import TrlSettings
from benchmarks.support.stopwatch import Stopwatch
from longrein import Attempt, CommandResult
from longrein.config.loading import load_config
from longrein.models.files import ModelFiles
from longrein.orchestrator.config import RunConfig
from longrein.runtime.accelerator import use_fastest_fp32_products
from longrein.sandboxes.factory import SandboxFactory
from longrein.tasks.staging import staged
from tests.support.commands import REPOSITORY

AGENT = runpy.run_path(str(REPOSITORY / "examples/chores/agent.py"))
REPLY_TOKENS = 32


class Episode:
    """The agent at one task, with the tokens that TRL trains on."""

    def __init__(self, task, sandbox, tokenizer):
        self._task = task
        self._sandbox = sandbox
        self._tokenizer = tokenizer
        self._messages = [*AGENT["OPENING"], {"role": "user", "content": task.prompt}]
        self.prompt_ids = self._encode(self._prompt_text())
        self.completion_ids = []
        self.is_sampled = []
        self.ended = False

    async def take_reply(self, reply_ids, *, is_last):
        """Run the reply's command, and add the shell's answer if there is another turn."""
        self._extend(reply_ids, sampled=True)
        reply = self._tokenizer.decode(reply_ids, skip_special_tokens=True)
        block = re.search(r"```(?:bash)?\n(.*?)```", reply, re.DOTALL)
        if block is None or block[1].strip() == "exit":
            self.ended = True
            return
        answer = await self._shell(block[1])
        if is_last:
            return
        text_so_far = self._prompt_text() + reply
        if reply_ids[-1] == self._tokenizer.eos_token_id:
            text_so_far += self._tokenizer.eos_token
        self._messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]
        self._extend(self._encode(self._prompt_text()[len(text_so_far) :]), sampled=False)

    async def reward(self, sandboxes):
        agent_result = CommandResult(exit_code=0, stdout="", stderr="")
        score = await self._task.verifier.score(Attempt(self._task, self._sandbox, agent_result, sandboxes=sandboxes))
        return score.reward

    async def _shell(self, command):
        result = await self._sandbox.run(["bash", "-c", command], timeout=5)
        if result.limit == "time":
            return "Timed out."
        return f"{(result.stdout + result.stderr)[:100]}Exit code {result.exit_code}."

    def _prompt_text(self):
        return self._tokenizer.apply_chat_template(self._messages, add_generation_prompt=True, tokenize=False)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _extend(self, ids, *, sampled):
        self.completion_ids += ids
        self.is_sampled += [int(sampled)] * len(ids)


class Rollouts:
    """TRL's `rollout_func`, which plays all of a step's episodes a turn at a time.

    It samples from a copy of the model. TRL's own ways either cast each weight to bf16 again for every token, or with
    continuous batching cast the trained weights for good, which would round small updates away.
    """

    def __init__(self, *, folder, tokenizer, tasks, sandbox_config, settings):
        dtype = torch.bfloat16 if settings.bf16 else torch.float32
        self._sampler = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)  # A cast would round RoPE's angles.
        self._tokenizer = tokenizer
        self._tasks = {task.id: task for task in tasks}
        self._settings = settings
        self._runner = asyncio.Runner()
        self._sandboxes = self._runner.run(SandboxFactory.create(sandbox_config))
        eos = tokenizer.eos_token_id
        self._generation = GenerationConfig(
            max_new_tokens=REPLY_TOKENS, do_sample=True, top_k=0, eos_token_id=eos, pad_token_id=eos
        )

    def __call__(self, task_ids, trainer):
        self._sampler.load_state_dict(trainer.model.state_dict())
        return self._runner.run(self._play([self._tasks[task_id] for task_id in task_ids]))

    async def _play(self, tasks):
        async with AsyncExitStack() as stack:
            opening = [stack.enter_async_context(staged(self._sandboxes, task)) for task in tasks]
            sandboxes = await asyncio.gather(*opening)
            episodes = [Episode(*pair, self._tokenizer) for pair in zip(tasks, sandboxes, strict=True)]
            for turn in range(1, AGENT["MAX_TURNS"] + 1):
                await self._take_turn(episodes, is_last=turn == AGENT["MAX_TURNS"])
            rewards = await asyncio.gather(*(episode.reward(self._sandboxes) for episode in episodes))
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "env_mask": [episode.is_sampled for episode in episodes],
            "logprobs": None,
            "score": rewards,
        }

    async def _take_turn(self, episodes, *, is_last):
        running = [episode for episode in episodes if not episode.ended]
        if not running:
            return
        sample = self._sample_continuously if self._settings.continuous_batching else self._sample_padded
        replies = sample([episode.prompt_ids + episode.completion_ids for episode in running])
        pairs = zip(running, replies, strict=True)
        await asyncio.gather(*(episode.take_reply(reply, is_last=is_last) for episode, reply in pairs))

    def _sample_continuously(self, prompts):
        batching = ContinuousBatchingConfig(
            page_size=self._settings.page_tokens,
            num_blocks=16384 // self._settings.page_tokens,
            max_batch_tokens=self._settings.prefill_tokens,
        )
        outputs = self._sampler.generate_batch(prompts, self._generation, batching, warmup=False)
        return [output.generated_tokens for output in outputs.values()]

    def _sample_padded(self, prompts):
        inputs = self._tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        sequences = self._sampler.generate(**inputs, generation_config=self._generation)
        replies = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        eos = self._tokenizer.eos_token_id
        return [reply[: reply.index(eos) + 1] if eos in reply else reply for reply in replies]


class Laps(TrainerCallback):
    """Runs the stopwatch, and stops it to save each step's model for scoring."""

    def __init__(self, folder):
        self._folder = folder
        self._stopwatch = Stopwatch(folder)

    def on_train_begin(self, args, state, control, **_):
        self._stopwatch.lap()

    def on_step_end(self, args, state, control, model, processing_class, **_):
        self._stopwatch.lap()
        with self._stopwatch.paused():
            destination = self._folder / f"step-{state.global_step}"
            weights = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
            model.save_pretrained(destination, state_dict=weights)
            processing_class.save_pretrained(destination)


def verifier_score(score, **_):
    return score


def grpo_config(config, settings):
    """Translate a Longrein config.

    TRL trains once on fresh samples, so its ratio is 1 and nothing is clipped. Its loss is then Longrein's default: the
    reward less its group's mean, averaged over all the step's tokens.
    """
    episodes = config.rollout.groups_per_step * config.rollout.group_size
    return GRPOConfig(
        output_dir=str(config.run_dir),
        seed=config.seed,
        max_steps=config.steps,
        num_generations=config.rollout.group_size,
        per_device_train_batch_size=settings.micro_batch,
        gradient_accumulation_steps=episodes // settings.micro_batch,
        loss_type="dapo",
        scale_rewards="none",
        beta=0.0,
        learning_rate=config.trainer.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=config.trainer.max_grad_norm,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=settings.bf16,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
    )


def main():
    config = load_config(Path(sys.argv[1]), [], RunConfig)
    settings = TrlSettings(**json.loads(sys.argv[2]))
    use_fastest_fp32_products(torch.device("cpu"))
    folder = ModelFiles.find(config.model, weights=True).folder
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tasks = config.tasks.chosen()
    rollouts = Rollouts(
        folder=folder, tokenizer=tokenizer, tasks=tasks, sandbox_config=config.sandbox, settings=settings
    )
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=grpo_config(config, settings),
        train_dataset=Dataset.from_dict({"prompt": [task.id for task in tasks]}),
        rollout_func=rollouts,
        reward_funcs=verifier_score,
        callbacks=[Laps(config.run_dir)],
    )
    trainer.train()


if __name__ == "__main__":
    main()
