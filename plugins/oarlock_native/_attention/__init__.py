"""Finding attention and its gradient among a segment's nodes, however a model spells them."""

from oarlock_native._attention.matching import is_fusable, with_fused_attention

__all__ = ["is_fusable", "with_fused_attention"]
