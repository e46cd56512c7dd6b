"""The types of the modules that we patch. transformers is imported only to check them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.nn import Module

__all__ = ["Arguments", "Config", "Layer", "Model"]
Arguments = dict[str, Any]  # of a `forward`, by name

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config
    from transformers import PreTrainedModel

    class Layer(Module):
        _packing: Any  # the model's `ModelPacking`, which is built on these types
        _unpacked_forward: Callable[..., Any]
        _argument_names: tuple[str, ...]
        config: Config

        def __getattr__(self, name: str) -> Any: ...  # a family's own parts

    class Model(PreTrainedModel, Layer):  # type: ignore[no-untyped-call]
        def get_output_embeddings(self) -> Layer | None: ...

else:
    Config = object
    Layer = Module
    Model = Module
