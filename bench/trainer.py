"""Times an optimizer step of TRL's trainers with and without `pack_trainer`.

    python -m bench.trainer
    python -m bench.trainer --model Qwen/Qwen3-0.6B --attention flash_attention_2 --prompt 2048

It reads `pack_trainer(compare=)`'s figures. The responses are random tokens, and the time to make
and reward them is left out.
"""

import argparse
import contextlib
import functools
import io
import statistics

import torch
import transformers
from datasets import disable_progress_bars

from bench.training.models import DEVICE, make_model
from bench.training.trainers import GROUP, generated, grpo, sft, skipping_head
from packing.torch import pack_trainer

CASES = {
    ("GRPO", "padded"): grpo,
    ("SFT", "padded"): sft,
    ("SFT", "padding-free"): functools.partial(sft, padding_free=True),
}
FIGURES = ("speed", "memory", "gradient_difference", "rounding")


def compare(trainer, turns):
    """The median of each figure over some compared steps."""
    pack_trainer(trainer, compare=1).remove_callback(transformers.PrinterCallback)
    entries = []
    with contextlib.redirect_stdout(io.StringIO()), skipping_head():
        for _ in range(turns):
            trainer.train()
            entries.append(trainer.state.log_history[0])
    return {name: statistics.median(x[f"packing/{name}"] for x in entries) for name in FIGURES}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a name or folder; by default, a small random Qwen2")
    parser.add_argument("--attention", default=None, help="such as flash_attention_2")
    for name, default, meaning in [
        ("prompt", 256, "the median tokens in a prompt"),
        ("response", 48, "the median tokens in a response"),
        ("prompts", 8, f"the prompts in a step, each with {GROUP} responses"),
        ("batch", 8, "the rows in one of the trainer's micro-batches"),
        ("turns", 3, "the runs of each step"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args(argv)
    torch.set_num_threads(1 if options.model is None else torch.get_num_threads())
    disable_progress_bars()
    transformers.logging.set_verbosity_error()
    load = functools.partial(make_model, "padded")
    if options.model:
        load = functools.partial(
            transformers.AutoModelForCausalLM.from_pretrained,
            options.model,
            attn_implementation=options.attention,
            dtype=torch.float32 if DEVICE == "cpu" else torch.bfloat16,
            device_map=DEVICE,
        )
    groups = generated(options.prompt, options.response, options.prompts)
    line = "{:9}{:14}{:>7}{:>13}{:>21}{:>10}".format
    print(line("Trainer", "Against", "Speed", "Peak memory", "Gradient difference", "Rounding"))
    for case, make in CASES.items():
        found = compare(make(load(), groups, options.batch), options.turns)
        cells = map(format, found.values(), (".2f", ".2f", ".0e", ".0e"))
        print(line(*case, *cells), flush=True)


if __name__ == "__main__":
    main()
