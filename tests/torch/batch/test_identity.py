"""When two rows begin alike."""

import torch

from packing import PrefixTree
from packing.torch import enable_packing, packing_stats
from packing.torch._batch.hashing import fingerprint
from packing.torch._step.rows import join, read_rows
from tests.support.architectures import image_sample, padded_images
from tests.support.models import tiny_vision_model


def test_an_image_differs_from_its_mirror():
    image = torch.zeros(3, 400, 400)
    image[:, 7, 9] = 1
    assert fingerprint(image) == fingerprint(image.clone()) != fingerprint(image.flip(2))


def test_rows_are_planned_to_share_what_the_model_shares():
    batch = padded_images([image_sample("llava", image) for image in (1, 2, 1)])
    ids = torch.nn.functional.pad(batch["input_ids"], (1, 0), value=5)
    batch |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    rows = read_rows(batch, {})
    planned = PrefixTree([row.hashes() for row in rows]).tokens()
    model = enable_packing(tiny_vision_model("llava"), share_prefixes=True)
    model(**join(rows, 0, torch.device("cpu")))
    assert planned == packing_stats(model)["computed_tokens"] < 2 * ids.shape[1]
