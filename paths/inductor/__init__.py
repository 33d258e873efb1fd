"""TorchInductor, through `torch.compile` and ahead of time."""
