"""A few steps of policy-gradient training, in which rollout and trainer agree to the last bit.

Usage: python policy_gradient.py [--model NAME] [--steps N]

The rollout decodes a left-padded batch through a cache. The trainer runs packed micro-batches
through the fused head. The reward is the share of digits in an answer.
"""

import argparse
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kitchen

PROMPTS = ("What is 17 + 25?", "How many days are there in a leap year?")
ANSWERS_PER_PROMPT = 4
MOST_TOKENS = 12
MICRO_BATCH = 3
CLIP = 0.2


class Episode(NamedTuple):
    prompt: Tensor
    answer: Tensor
    logps: Tensor


def roll_out(model: Any, tokenizer: Any) -> list[Episode]:
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(chats, **options)
    result = model.generate(
        **batch,
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        max_new_tokens=MOST_TOKENS,
        num_return_sequences=ANSWERS_PER_PROMPT,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answers = result.sequences[:, batch.input_ids.shape[1] :]
    logps = kitchen.logp(torch.stack(result.logits, 1), answers)
    episodes = []
    for index, answer in enumerate(answers):
        row = index // ANSWERS_PER_PROMPT
        prompt = batch.input_ids[row, batch.attention_mask[row].bool()]
        ends = answer == tokenizer.eos_token_id
        kept = ends.cumsum(0) - ends.long() == 0
        episodes.append(Episode(prompt, answer[kept], logps[index, kept]))
    return episodes


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


def score(model: Any, episodes: list[Episode]) -> Tensor:
    """Return the log-probabilities of the answers' tokens, from one packed call."""
    inputs = [torch.cat([each.prompt, each.answer[:-1]]) for each in episodes]
    ignored = [torch.full((len(each.prompt) - 1,), -100) for each in episodes]
    pairs = zip(ignored, episodes, strict=True)
    targets = torch.cat([torch.cat([skipped, each.answer]) for skipped, each in pairs])[None]
    positions = torch.cat([torch.arange(len(ids)) for ids in inputs])[None]
    hidden = model.base_model(torch.cat(inputs)[None], position_ids=positions, use_cache=False)[0]
    logps = kitchen.linear_logp(hidden, model.get_output_embeddings().weight, targets)
    return logps[targets != -100]


def accumulate(model: Any, episodes: list[Episode], advantages: Tensor) -> Tensor:
    """Fill in the gradients of the clipped objective, and return each token's importance ratio."""
    lengths = torch.tensor([len(each.answer) for each in episodes])
    ratios = []
    with kitchen.invariant_gradients(model):
        for first in range(0, len(episodes), MICRO_BATCH):
            some = slice(first, first + MICRO_BATCH)
            rolled_out = torch.cat([each.logps for each in episodes[some]])
            ratio = (score(model, episodes[some]) - rolled_out).exp()
            advantage = advantages[some].repeat_interleave(lengths[some])
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            # The divisor is that of the whole batch, so the micro-batches change no token's weight.
            (-gain.sum() / lengths.sum()).backward()
            ratios.append(ratio.detach())
    return torch.cat(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    kitchen.patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    with kitchen.deterministic("portable"):
        for step in range(1, arguments.steps + 1):
            episodes = roll_out(model, tokenizer)
            texts = [tokenizer.decode(each.answer, skip_special_tokens=True) for each in episodes]
            rewards = torch.tensor(list(map(reward, texts))).view(-1, ANSWERS_PER_PROMPT)
            centred = rewards - rewards.mean(1, keepdim=True)
            advantages = centred / (rewards.std(1, keepdim=True) + 1e-4)

            ratios = accumulate(model, episodes, advantages.flatten())
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(
                f"step {step}  reward {rewards.mean():.3f}  gradient norm {norm:.2f}"
                f"  importance ratio {ratios.min().item()!r} to {ratios.max().item()!r}"
                f" over {len(ratios)} tokens"
            )


if __name__ == "__main__":
    main()
