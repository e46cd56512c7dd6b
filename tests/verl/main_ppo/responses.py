"""Canned responses. They finish shortest first, as under continuous batching."""

import asyncio
import json
import os
from collections import Counter
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

# By prompt, then by response: its turns, each of which becomes a row, and its reward.
RESPONSES = json.loads((Path(os.environ["MAIN_PPO_FOLDER"]) / "responses.json").read_text())
STEPS = {}
ASKED = Counter()


class Loop(AgentLoopBase):
    async def run(self, sampling_params, **row):
        messages = list(row["raw_prompt"])
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        index = int(row["index"])
        number = row.get("session_id", ASKED[index])  # the older trainer numbers none
        ASKED[index] += 1
        turns, reward = RESPONSES[index][number]
        step = index // self.config.data.train_batch_size
        await self.take_turn(step, (len(turns[-1]), index, number))
        extra = {"min_global_steps": step, "max_global_steps": step, "reward_extra_info": {}}
        outputs = [
            AgentLoopOutput(
                prompt_ids=prompt,
                response_ids=ids,
                response_mask=[1] * len(ids),
                reward_score=reward,
                num_turns=2,
                metrics={},
                extra_fields=dict(extra),
            )
            for ids in turns
        ]
        return outputs if self.config.trainer.use_v1 else outputs[-1]

    async def take_turn(self, step, key):
        """Waits for the step's responses with lower keys, so that every run has one order."""
        tasks, all_have_come = STEPS.setdefault(step, ({}, asyncio.Event()))
        tasks[key] = asyncio.current_task()
        if len(tasks) == self.config.data.train_batch_size * self.rollout_config.n:
            all_have_come.set()
        await all_have_come.wait()
        if earlier := [each for each in tasks if each < key]:
            await asyncio.wait([tasks[max(earlier)]])
