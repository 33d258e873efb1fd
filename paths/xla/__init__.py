"""The user's module in JAX, through our own lowering of its ATen graph."""

from crosspath.paths.xla.user_rules import jax_rule

__all__ = ["jax_rule"]
