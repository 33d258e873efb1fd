"""Two models of images for `steps.py`: a ResNet, and a net with a fault to plant."""

import torch
from steps_text import step_of
from torch import nn
from torch.nn import functional as F

WIDTHS = (3 * 16 * 16, 32, 32, 32)


def images():
    return torch.randn(8, 3, 16, 16)


def calls():
    return [(images(),) for _ in range(200)]


def convolution(channels, out, stride=1):
    return nn.Sequential(nn.Conv2d(channels, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out))


class Residual(nn.Module):
    def __init__(self, channels, out, stride):
        super().__init__()
        self.first, self.second = convolution(channels, out, stride), convolution(out, out)
        self.skip = convolution(channels, out, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        stem = convolution(3, 16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.body = nn.Sequential(*stem, Residual(16, 16, 1), Residual(16, 32, 2))
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        return F.cross_entropy(self.head(self.body(x).mean((2, 3))), x[:, :, 0, 0].argmax(1))


def resnet():
    return ResNet(), (images(),)


class Planted(nn.Module):
    """Compiled, one gradient or one buffer's update is off. As data, it needs no recompile."""

    def __init__(self, target, size, start):
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, WIDTHS, WIDTHS[1:]))
        for layer in self.layers:
            layer.register_buffer("mean", torch.zeros(layer.out_features))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("start", torch.tensor(float(start)))
        self.register_buffer("sizes", size * torch.eye(3 * len(self.layers))[target].view(-1, 3))

    def forward(self, x):
        self.count += 1
        errors = self.sizes * (self.count >= self.start) * torch.compiler.is_compiling()
        x = x.flatten(1)
        for layer, (of_weight, of_bias, of_mean) in zip(self.layers, errors, strict=True):
            weight = layer.weight + (layer.weight - layer.weight.detach()) * of_weight
            bias = layer.bias + (layer.bias - layer.bias.detach()) * of_bias
            x = F.dropout(F.gelu(F.linear(x, weight, bias)), 0.1)
            layer.mean += 0.1 * (x.detach().mean(0) - layer.mean) * (1 + of_mean)
        return (x - 1).square().mean()


def planted(target=0, size=0.0, start=1):
    return step_of(Planted(target, size, start)), (images(),)
