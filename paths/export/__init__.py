"""A model as one graph from `torch.export`, for the paths that compile one."""
