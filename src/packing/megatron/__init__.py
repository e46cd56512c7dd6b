"""Shared prefixes for Megatron-Core's `GPTModel`. Needs the extra `torch`, and megatron-core."""

from packing._extras import needs_extra

with needs_extra("torch", "packing.megatron"):
    from packing.megatron._enabling import disable_packing, enable_packing, packing_stats

__all__ = ["disable_packing", "enable_packing", "packing_stats"]
