"""`breaks`: where `torch.compile` breaks the graph."""
