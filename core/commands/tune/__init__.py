"""`tune`: the fastest configuration that is right."""
