"""A model that a `device_map` spreads over two simulated GPUs, in a process of its own."""

from tests.support import second_device

if __name__ == "__main__":
    second_device.install(count=2)

    import torch

    from packing.torch import pack_trainer
    from packing.torch._step.regrouping import Regrouping
    from tests.support.trainers import build, plain
    from tests.torch.trainers.test_own_code import with_loss

    def spread(model, *arguments, **settings):
        places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
        places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
        model = type(model).from_pretrained(model.name_or_path, device_map=places)
        return plain(model, *arguments, **settings)

    kind = with_loss(plain, lambda *given: given[3]())
    changes = {"attention_dropout": 0.5}
    trainer = build(
        spread, changes=changes, kind=kind, max_steps=1, use_cpu=False, dataloader_pin_memory=False
    )
    outputs = {True: [], False: []}
    run = Regrouping.run

    def noting(rows, slot):
        values = run(rows, slot)
        outputs[torch.is_grad_enabled()].append(values["log_probs"].tolist())
        return values

    Regrouping.run = noting
    pack_trainer(trainer, capacity=50).train()
    assert outputs[False] and outputs[False] == outputs[True][1:], outputs
    print("passed")
