"""Small real transformers models, and samples for them."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

VOCABULARY = 50
_SETTINGS = {
    "llama": {"intermediate_size": 32, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2},
    "bloom": {},
    "mamba": {"state_size": 4},
    "llama4_text": {
        "intermediate_size": 32,
        "intermediate_size_mlp": 32,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "num_local_experts": 2,
        "no_rope_layer_interval": 2,
    },
}


def tiny_model(name="llama", attention="sdpa", initializer_range=0.2, **changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    settings = {"initializer_range": initializer_range, **_SETTINGS[name], **changes}
    config = AutoConfig.for_model(name, **(shape | tokens | settings))
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tiny_tokenizer():
    """Each token is its number, but for the first three."""
    words = {
        word: n for n, word in enumerate(["<pad>", "<s>", "</s>", *map(str, range(3, VOCABULARY))])
    }
    tokenizer = Tokenizer(models.WordLevel(words, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


IMAGE, VIDEO, IMAGE_START, IMAGE_END = 49, 48, 47, 46
VISION_MODELS = ("llava", "qwen2_5_vl", "qwen3_vl")


def tiny_vision_model(name, attention="sdpa"):
    torch.manual_seed(0)
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 32,
        "initializer_range": 0.2,
    }
    text.update(
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        bos_token_id=1,
        eos_token_id=2,
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2, "initializer_range": 0.2}
    marks = {"image_token_id": IMAGE}
    if name == "llava":
        text["model_type"] = "llama"
        vision.update(
            model_type="clip_vision_model", image_size=4, num_hidden_layers=2, num_attention_heads=2
        )
    else:
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
        text["rope_parameters"] = rope
        vision.update(depth=2, num_heads=2, out_hidden_size=32, temporal_patch_size=1)
        marks.update(
            video_token_id=VIDEO, vision_start_token_id=IMAGE_START, vision_end_token_id=IMAGE_END
        )
    if name == "qwen3_vl":
        text["head_dim"] = 16
        vision.update(deepstack_visual_indexes=[0], num_position_embeddings=16)
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision, **marks)
    return AutoModelForImageTextToText.from_config(config, attn_implementation=attention)


def images_encoded(model):
    """A list that gets the number of patches or images in each forward pass of the tower."""
    seen, tower = [], getattr(model.model, "visual", None) or model.model.vision_tower

    def note(_, arguments, options):
        seen.append(len(arguments[0] if arguments else options["pixel_values"]))

    tower.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def rollouts(count, longest=24, seed=0):
    """Samples whose labels leave out a prompt. `loss_tokens` counts the labels that are left."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index, length in enumerate(torch.randint(3, longest + 1, (count,), generator=generator)):
        tokens = torch.randint(VOCABULARY, (int(length),), generator=generator).tolist()
        prompt = 1 + index % (len(tokens) - 1)
        labels = [-100] * prompt + tokens[prompt:]
        samples.append(
            {
                "input_ids": tokens,
                "labels": labels,
                "index": index,
                "loss_tokens": len(tokens) - prompt,
            }
        )
    return samples


def lengths_of(samples):
    return [len(sample["input_ids"]) for sample in samples]
