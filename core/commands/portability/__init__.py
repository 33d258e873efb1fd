"""`portability`: how tied a model is to one vendor."""
