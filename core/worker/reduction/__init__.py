"""Takes a model apart into a program of ops, and shrinks that while a fault remains."""
