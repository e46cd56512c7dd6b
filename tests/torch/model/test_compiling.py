"""A packed model stays compiled, in a few graphs, as its batches vary."""

import pytest
import torch
from accelerate.utils import compile_regions

from packing.torch import PackedCollator, enable_packing, token_logprobs
from tests.support.architectures import small
from tests.support.comparing import by_logits, outputs_and_gradients


@pytest.fixture
def graphs():
    """A compiler that traces the backward pass too, and the graphs that it has been given."""

    class Graphs(list):
        def compiler(self, graph, inputs):
            self.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch._dynamo.config.patch(
        fail_on_recompile_limit_hit=True,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # transformers has one of its own
    ):
        yield Graphs()
    torch.compiler.reset()


def batch_of(rows):
    tokens = torch.randint(3, 40, (rows, 9 + rows), generator=torch.Generator().manual_seed(rows))
    tokens[:, :4] = 5
    mask = torch.arange(9 + rows) < torch.arange(rows)[:, None] + 6
    return {"input_ids": tokens, "attention_mask": mask.long()}


def by_layer(model, backend):
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    return model


def whole(model, backend):
    return torch.compile(model, backend=backend)


def by_accelerate(model, backend):
    return compile_regions(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    ("compiled", "checkpointing"), [(by_layer, True), (whole, False), (by_accelerate, False)]
)
@pytest.mark.long
def test_as_the_rows_vary(compiled, checkpointing, graphs):
    plain, model = small("mistral").train(), small("mistral").train()
    if checkpointing:
        model.activation_checkpointing_enable()
    model = compiled(enable_packing(model, share_prefixes=True), graphs.compiler)
    for rows in range(2, 12):
        before = len(graphs)
        found, expected = (outputs_and_gradients(each, batch_of(rows)) for each in (model, plain))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
        assert rows < 5 or len(graphs) == before
    assert any("packing.attention" in code and "silu" in code for code in graphs) or checkpointing


def test_rows_of_a_fixed_shape_compile_once(graphs):
    model = by_layer(enable_packing(small("llama", num_hidden_layers=10)), graphs.compiler)
    for count in range(1, 6):
        model(**PackedCollator(fixed_shape=(32, 6))([[5, 6, 7]] * count)).loss.backward()
    assert len(graphs) == 1


def test_token_logprobs(graphs):
    plain = small("granite", logits_scaling=2.0)
    model = enable_packing(small("granite", logits_scaling=2.0), share_prefixes=True)
    model = whole(model, graphs.compiler)
    for rows in range(2, 12):
        before, batch = len(graphs), batch_of(rows)
        torch.testing.assert_close(token_logprobs(model, **batch), by_logits(plain, **batch))
        assert rows < 5 or len(graphs) == before
