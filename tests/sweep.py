"""Tries every causal language model in transformers at a tiny size, and writes the docs' table.

python -m tests.sweep [MODEL_TYPE ...]

With no names it takes some minutes, and rewrites the table unless a model is wrong.
"""

import copy
import re
import sys
import textwrap
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packing import PackingError
from packing.torch import PackedCollator, enable_packing, packing_stats
from tests.support.architectures import padded_batch
from tests.support.comparing import outputs_and_gradients
from tests.support.sizes import tiny

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
EXACT = "exact"


def build(name):
    """The model with no parameter left at zero, where it could hide a fault."""
    model = tiny(name).train()
    for module in model.modules():
        for key, value in vars(module).items():
            if isinstance(value, float) and (key == "p" or re.search("drop|jitter", key)):
                setattr(module, key, 0.0)
    with torch.no_grad():
        for each in (model.get_input_embeddings().weight[0], *model.parameters()):
            if each.is_floating_point() and not each.any():
                each.normal_(std=0.1)
    return model


def batches():
    """One with a hole, and one with none, which recurrent layers run in another way."""
    holed, whole = padded_batch(), padded_batch()
    whole["attention_mask"][2], whole["input_ids"][2, 9:12] = 1, 7
    return holed, whole


def gap(found, expected):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


def loss_gap(packed, model):
    """In the models' own losses, whose first label of a row is predicted from any left padding."""
    batch = batches()[1]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    try:
        expected = model(**batch, use_cache=False).loss
    except (TypeError, ValueError):  # it takes no labels, or others
        return 0.0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this call runs unpacked")
        return 0.0 if expected is None else abs(float(packed(**batch).loss / expected) - 1)


def verdict(name, model, share):
    """`EXACT`, or what follows "refused: " or "wrong: "."""
    try:
        packed = build(name).train(model.training).to(model.dtype)
        enable_packing(packed, share_prefixes=share)
    except PackingError as error:
        return "refused: " + re.sub(r"^\w+ cannot be packed: |; to batch it.*", "", str(error))
    try:
        if packed.supports_gradient_checkpointing:
            packed.activation_checkpointing_enable()
        gaps = [
            gap(*(outputs_and_gradients(each, batch, use_cache=False) for each in (packed, model)))
            for batch in batches()
        ]
        stats = packing_stats(packed)
        if stats["computed_tokens"] > stats["real_tokens"] - share:
            return "wrong: it saves nothing"
        samples = [list(range(3, 12)), [3, 4, 5, 9, 8, 7], [20, 21]]
        with torch.no_grad():
            row = packed(**{**PackedCollator()(samples), "labels": None}).logits[0]
            alone = [model(input_ids=torch.tensor([x]), use_cache=False).logits[0] for x in samples]
            gaps += [gap([row], [torch.cat(alone)]), loss_gap(packed, model)]
    except PackingError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"wrong: {error!r}"
    if all(each < 2e-4 for each in gaps):
        return EXACT
    if model.dtype == torch.float32:  # some models magnify rounding, but a fault stays in float64
        return verdict(name, copy.deepcopy(model).double(), share)
    return f"wrong: by {gaps}"


def sweep(name):
    """The verdicts without and with sharing, or else why the model does not run at this size."""
    try:
        with torch.device("meta"):
            if tiny(name).num_parameters() > 6e7:
                return "too large"
        model = build(name)
        first, second = (outputs_and_gradients(model, batches()[0], use_cache=False) for _ in "12")
        if not gap(first, second) < 1e-6:  # it draws random numbers in training
            first, second = (outputs_and_gradients(model.eval(), batches()[0]) for _ in "12")
        if not gap(first, second) < 1e-6:
            return "not repeatable"
    except Exception as error:
        return repr(error)
    return verdict(name, model, False), verdict(name, model, True)


def table(results):
    built = {name: each for name, each in results.items() if isinstance(each, tuple)}
    groups = {"Exact, with and without sharing": [], "Exact without sharing": [], "Refused": []}
    for name, verdicts in built.items():
        [*groups.values()][2 - verdicts.count(EXACT)].append(name)
    groups["Does not run at a tiny size, so not tried"] = sorted(results.keys() - built.keys())
    rows = [f"| {what} | {len(names)} | {', '.join(names)} |" for what, names in groups.items()]
    heading = f"| In transformers {transformers.__version__} | Count | `model_type` |"
    return "\n".join([heading, "|---|--:|---|", *rows])


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    for name in names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[name] = found = sweep(name)
        shown = dict.fromkeys(found) if isinstance(found, tuple) else [f"not built: {found}"]
        print(name, *(textwrap.shorten(each, 200) for each in shown), sep=" | ", flush=True)
    is_wrong = any(each.startswith("wrong") for found in results.values() for each in found)
    if not names and not is_wrong:
        marked = f"<!-- sweep -->\n{table(results)}\n<!-- end of sweep -->"
        text = PAGE.read_text(encoding="utf-8")
        text = re.sub(r"<!-- sweep -->.*<!-- end of sweep -->", marked, text, flags=re.DOTALL)
        PAGE.write_text(text, encoding="utf-8")
    return is_wrong


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
