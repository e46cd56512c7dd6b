"""Importing this packs the FSDP engines for language models that verl builds from then on.

verl imports it under `actor_rollout_ref.model.external_lib=packing.verl`.
"""

from packing._extras import needs_extra

with needs_extra("verl", "packing.verl"):
    from packing.verl._registering import register

__all__: list[str] = []

register()
