"""The user's module in JAX, through our own lowering of its ATen graph."""
