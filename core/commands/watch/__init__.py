"""`watch`: what `torch.compile` does in a program that runs as it is."""
