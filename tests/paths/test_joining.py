"""Linear layers that read one tensor become one matmul."""

import copy

import torch
from torch import nn

from crosspath.paths.contract import Inputs, Target, Workload
from crosspath.paths.transforms.precision import apply_transforms
from crosspath.paths.transforms.submodules import joinable_layers
from crosspath.records.case import ModelTransforms


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(4, 4), nn.Linear(4, 2, bias=False), nn.Linear(4, 2)
        self.before, self.after, self.twice = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, other=None):
        q, k, v = self.q(x), self.k(x if other is None else other), self.v(x)
        before = self.before(q)
        after = self.after(q.add_(1))
        return self.twice(self.twice(x)) + before * after + torch.cat([k, v], 1).view(-1, 4)


@torch.no_grad()
def test_only_layers_with_one_unchanged_input_are_joined_and_they_trace_as_one_matmul():
    model, x = Net(), torch.randn(3, 4)
    workload, target = Workload(model, Inputs((x,))), Target(torch.device("cpu"), "float32")
    plain, groups = copy.deepcopy(model), joinable_layers(workload, target)
    assert groups == (("q", "k", "v"),)
    apply_transforms(model, ModelTransforms(joined=groups), torch.device("cpu"), "float32")
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    exported = torch.export.export(model, (x,)).module()
    for function in (model, compiled, compiled, exported):
        torch.testing.assert_close(function(x), plain(x))
    assert [sum("linear" in str(node.target) for node in g.graph.nodes) for g in graphs] == [5]
    torch.testing.assert_close(model(x, -x), plain(x, -x))
