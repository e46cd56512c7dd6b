"""Every private name of another library that we rely on, in one table.

A library may drop such a name in any release. Some losses would be silent: a method that we
override is no longer called, or an attribute that we look for is no longer set. So each feature
asks for its names before it runs, and then raises or falls back, naming the missing one.

    require("mixin")                       # raises PackingError
    if cause := missing("GRPOTrainer"):    # or gives the cause, for a fallback
        ...

`tests/core/test_private_names.py` fails if the source uses a private name that is not listed here.
"""

import functools
import importlib
import inspect
import pkgutil
import re
import sys
from dataclasses import dataclass
from types import ModuleType

from packing._core.errors import PackingError


@dataclass(frozen=True)
class Names:
    """The private names that one feature needs from one module or class.

    Attributes:
        owner: a module, or "module:Class".
        defines: attributes of the owner itself, such as methods.
        mentions: names that the owner's code sets or reads on other objects. They exist only while
            a program runs, so we look for them in its source.
        used_with: a module. Until a program imports it, these names cannot matter. By default it
            is the library.
        since, until: the first and the last release of the library in which we need them.
    """

    feature: str
    owner: str
    defines: str = ""
    mentions: str = ""
    used_with: str = ""
    since: tuple[int, ...] = (0,)
    until: tuple[int, ...] = (sys.maxsize,)

    @property
    def library(self) -> str:
        return re.split("[.:]", self.owner)[0]


_FSDP = "torch.distributed.fsdp"
_FSDP2_STATE = f"{_FSDP}._fully_shard._fsdp_state"
_VERL_TRAINER = "verl.trainer.ppo.v1.trainer_base"
_VERL_OLDER = "verl.trainer.ppo.ray_trainer"
_VERL_WORKERS = "verl.workers.engine_workers"
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_SFT = "trl.trainer.sft_trainer"
_TRAINER = "transformers.trainer:Trainer"
_GRPO = "trl.trainer.grpo_trainer:GRPOTrainer"
_RLOO = "trl.trainer.rloo_trainer:RLOOTrainer"
_ROLLOUTS = "_generate_and_score_completions _get_per_token_logps_and_entropies"

TABLE = (
    # enable_packing, and all that is built on it. A missing name raises.
    Names(
        "model",
        "torch.utils._pytree",
        "tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
    ),
    Names("model", "torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    Names(
        "model",
        "torch.nn.modules.module:Module",
        "_call_impl _compiled_call_impl",
        "_modules _parameters _buffers _forward_pre_hooks _forward_hooks "
        "_backward_pre_hooks _backward_hooks",
    ),
    Names(
        "model",
        "torch.nn.modules.module",
        "_global_forward_pre_hooks _global_forward_hooks "
        "_global_backward_pre_hooks _global_backward_hooks",
    ),
    Names("model", "torch.nn.modules.batchnorm", "_BatchNorm"),
    Names("model", "torch:_C._functions.EmbeddingBackward0", "_saved_indices _sequence_nr"),
    Names("model", "torch:Tensor", "_backward_hooks _post_accumulate_grad_hooks _version"),
    Names(
        "model",
        "torch.distributed.fsdp._common_utils",
        mentions="_fsdp_wrapped_module",
        used_with=_FSDP,
    ),
    Names("model", f"{_FSDP}._runtime_utils", mentions="_sync_gradients", used_with=_FSDP),
    Names(
        "model",
        f"{_FSDP}._fully_shard._fully_shard",
        mentions="_get_fsdp_state reduce_grads all_reduce_grads",
        used_with=_FSDP,
    ),
    Names("model", _FSDP2_STATE, mentions="_fsdp_param_group", used_with=_FSDP),
    Names("model", _FSDP2_STATE, mentions="_fsdp_param_groups", used_with=_FSDP, since=(2, 13)),
    Names(
        "model",
        "torch.distributed.tensor.experimental._context_parallel._attention",
        "_replaced_functions",
        used_with="torch.distributed.tensor.experimental",
        since=(2, 10),
    ),
    Names(
        "model",
        "torch.distributed.fsdp._fully_shard._fully_shard",
        mentions="_is_fsdp_managed_module",
        used_with=_FSDP,
    ),
    Names(
        "model",
        "torch.distributed.fsdp._dynamo_utils",
        mentions="_is_fsdp_managed_module",
        used_with=_FSDP,
    ),
    Names(
        "model",
        "transformers.configuration_utils:PreTrainedConfig",
        "_attn_implementation",
        "_attn_implementation_internal",
    ),
    Names("model", "transformers.modeling_layers", mentions="_gradient_checkpointing_func"),
    Names("model", "transformers.generation.utils:GenerationMixin", "_supports_logits_to_keep"),
    Names(
        "model", "transformers.integrations.tensor_parallel", mentions="_hf_tp_plan", until=(5, 12)
    ),
    Names("model", "accelerate.accelerator", mentions="_original_forward"),
    Names(
        "model",
        "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator",
        "_invalidate_trace",
    ),
    Names("model", "deepspeed.runtime.engine", mentions="_is_gradient_accumulation_boundary"),
    # The attention kernels. Each is tried before use, and one that raises is named in a warning.
    Names(
        "tiled kernel",
        "torch:ops.aten",
        "_scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ),
    Names("flash kernel", "torch:ops.aten", "_flash_attention_forward _flash_attention_backward"),
    Names(
        "efficient kernel",
        "torch:ops.aten",
        "_efficient_attention_forward _efficient_attention_backward",
    ),
    # pack_trainer. A missing name raises.
    Names(
        "pack_trainer",
        _TRAINER,
        "_prepare_inputs training_step prediction_step compute_loss log get_batch_samples "
        "get_tp_size get_cp_size get_sp_size",
    ),
    Names("pack_trainer", _TRAINER, "_defer_fsdp_gradient_reduction", since=(5, 24)),
    Names("pack_trainer", "accelerate.state:GradientState", "_set_sync_gradients"),
    # TRL's trainers. With a name missing, one keeps its own micro-batches and warns.
    Names("fused head", "trl.trainer.utils", "FusedCausalLMOutput _CHUNKED_LOGPROB_CHUNK_SIZE"),
    Names("GRPOTrainer", _GRPO, _ROLLOUTS, "_step _entropy_bonus_enabled"),
    Names("RLOOTrainer", _RLOO, _ROLLOUTS, "_step"),
    # PackedTrainerMixin overrides or calls these. A missing name raises.
    Names(
        "mixin",
        _TRAINER,
        "_get_num_items_in_batch "
        "_get_collator_with_removed_columns _prepare_for_training _init_training_state _run_epoch "
        "_inner_training_loop _track_num_input_tokens _set_signature_columns_if_needed "
        "get_train_dataloader get_eval_dataloader get_test_dataloader get_tp_size "
        "get_batch_samples compute_loss log save_model set_initial_training_values training_step",
        "_signature_columns _created_lr_scheduler",
    ),
    Names("mixin", _TRAINER, mentions="_loss_shifts_labels", since=(5, 10)),
    Names("mixin", _SFT, mentions="_metrics _total_train_tokens", used_with=_SFT),
    # The sampler finds out how far a loader reads ahead. Reading a missing name raises.
    Names(
        "sampler",
        "torch.utils.data.dataloader",
        "_BaseDataLoaderIter",
        "_num_workers _prefetch_factor _in_order _sampler_iter",
    ),
    Names(
        "sampler",
        _STATEFUL,
        mentions="_snapshot_interval",
        used_with="torchdata.stateful_dataloader",
    ),
    Names("prepare_loader", "accelerate.accelerator", mentions="_schedulers"),
    # pack_dataset. A missing name raises.
    Names("datasets", "datasets.arrow_dataset", mentions="_indices _fingerprint"),
    Names("datasets", "datasets.iterable_dataset", mentions="_ex_iterable _formatting"),
    Names("packed rows", f"{_SFT}:SFTTrainer", "_prepare_dataset", used_with=_SFT),
    # The command line reads this key of a saved dataset's state.json, and says so if it is gone.
    Names("datasets", "datasets.arrow_dataset", mentions="_data_files"),
    # verl's drop-ins. A missing name raises.
    Names("nested tensors", "torch.nested._internal.nested_tensor", mentions="_ragged_idx"),
    # verl's engine. With a name missing, verl runs as it is and warns.
    Names("verl", "verl.workers.engine:EngineRegistry", "_engines"),
    Names(
        "verl",
        "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead",
        "_gradient_sync_context",
        "_autocast_dtype _qat_enabled",
    ),
    Names(
        "verl", f"{_VERL_WORKERS}:TrainingWorker", "_postprocess_output", used_with=_VERL_WORKERS
    ),
    # packing.verl.whole_groups. A missing name raises.
    Names("whole groups", f"{_VERL_TRAINER}:PPOTrainer", "_update_actor", used_with=_VERL_TRAINER),
    Names("whole groups", f"{_VERL_OLDER}:RayPPOTrainer", "_update_actor", used_with=_VERL_OLDER),
    Names("whole groups", "verl.single_controller.base.decorator", mentions="_query_dispatch_info"),
    # The kernels' disk cache. With a name missing, each process compiles for itself and warns.
    Names("kernel cache", "numba.core.dispatcher", mentions="_cache"),
    Names("kernel cache", "numba.core.caching", mentions="_impl _impl_class"),
    Names("kernel cache", "numba.core.codegen", mentions="_data_layout _optimize_functions"),
    Names("kernel cache", "numba.core.options", mentions="_nrt"),
)


def missing(feature: str) -> str | None:
    """Says which of the feature's names is gone, if any. Libraries not in use are not imported."""
    for row in TABLE:
        if row.feature != feature or sys.modules.get(row.used_with or row.library) is None:
            continue
        library = sys.modules[row.library]
        if row.since <= release_of(library) <= row.until and (name := _first_missing(row)):
            return f"{row.library} {library.__version__} has no {name} in {row.owner}"
    return None


def require(feature: str) -> None:
    """Raises unless all the feature's names exist."""
    if cause := missing(feature):
        raise PackingError(
            f"{cause}, which packing relies on; upgrade rl-packing, or install a release of that "
            "library that the README lists"
        )


def release_of(library: ModuleType) -> tuple[int, ...]:
    """The major and minor number of a library's version."""
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


def _first_missing(row: Names) -> str | None:
    defined = row.defines.split()
    mentioned = row.mentions.split()
    try:
        owner = pkgutil.resolve_name(row.owner)
    except (ImportError, AttributeError):
        return [*defined, *mentioned][0]
    gone = [name for name in defined if not hasattr(owner, name)]
    if mentioned:
        words = _words_in(row.owner.partition(":")[0])
        gone += [name for name in mentioned if name not in words]
    return gone[0] if gone else None


@functools.cache
def _words_in(module: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", inspect.getsource(importlib.import_module(module))))
