"""`reduce` and `--locate`: from a fault to its op, line and compiler stage."""
