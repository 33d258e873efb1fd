"""`kernels` and `fusion`: the code that each compiler generated."""
