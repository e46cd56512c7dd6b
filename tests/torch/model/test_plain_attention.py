"""`attention`, against SDPA on each sample alone."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from examples import plain_gpt
from packing import PackingError, PrefixTree, layout
from packing.torch import attention

SAMPLES = st.lists(st.lists(st.integers(0, 1), max_size=9), min_size=1, max_size=6).filter(any)


def alone(query, key, value, window=None, scale=None):
    gaps = torch.arange(query.shape[-3])[:, None] - torch.arange(query.shape[-3])
    seen = (gaps >= 0) & (gaps < (window or len(gaps)))
    tensors = (each.transpose(-3, -2) for each in (query, key, value))
    return scaled_dot_product_attention(*tensors, seen, scale=scale, enable_gqa=True).transpose(
        -3, -2
    )


@settings(max_examples=60)
@given(SAMPLES, st.booleans(), st.none() | st.integers(1, 10), st.sampled_from([None, 0.3]))
def test_outputs_and_gradients(samples, shares, window, scale):
    if shares:
        row = PrefixTree(samples).layout(range(len(samples)))
        paths = row.paths
    else:
        row = layout(list(map(len, samples)), align=2, pad_to_multiple=8)
        paths = np.split(row.token_indices, row.cu_seqlens[1:-1])
    torch.manual_seed(0)
    tensors = [torch.randn(len(row.position_ids), n, 8, requires_grad=True) for n in (4, 2, 2)]
    found = attention(*tensors, row, window=window, scale=scale)[np.concatenate(paths)]
    each_alone = (alone(*(x[path] for x in tensors), window, scale) for path in paths if len(path))
    expected = torch.cat(list(each_alone))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, tensors, weights) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_bad_input():
    row, ones = layout([2, 1]), torch.ones(3, 4, 8)
    for arguments, options, message in [
        ((ones[None], ones, ones, row), {}, "query has the shape"),
        ((ones, ones[:, :3], ones[:, :3], row), {}, "key has 3 heads"),
        ((ones, ones, ones, [2, 1]), {}, "layout is a list"),
        ((ones, ones, ones, row), {"window": 0}, "window"),
    ]:
        with pytest.raises(PackingError, match=message):
            attention(*arguments, **options)


def test_the_example_has_the_gradient_of_its_padded_run(monkeypatch):
    torch.manual_seed(0)
    model, samples = plain_gpt.GPT(), plain_gpt.draw_samples()
    loss, computed = plain_gpt.accumulate(model, samples)
    found = [each.grad for each in model.parameters()]
    model.zero_grad()
    monkeypatch.setattr(plain_gpt, "attention", lambda *given: alone(*given[:3]))
    labels = pad_sequence(samples, True, -100)
    logits = model(labels.clamp(min=0), torch.arange(labels.shape[1]), None)
    (expected := cross_entropy(logits[:, :-1].mT, labels[:, 1:])).backward()
    assert loss == pytest.approx(expected.item()) and computed < 0.35 * sum(map(len, samples))
    torch.testing.assert_close(found, [each.grad for each in model.parameters()])


def test_the_example_learns(capsys):
    plain_gpt.main()
    assert float(capsys.readouterr().out.splitlines()[-1].split()[3].rstrip(",")) < 1.2
