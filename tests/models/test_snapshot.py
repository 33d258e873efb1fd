import os
from dataclasses import dataclass

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from crosspath.models.workload import snapshot
from crosspath.models.workload.tree import leaves, map_tensors, tensors
from crosspath.models.workload.workload import Inputs, Workload


def unseeded():
    torch.seed()
    module = nn.Module()
    module.table, module.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
    module.head.weight = module.table.weight
    module.register_buffer("hidden", torch.randn(2, 3, 4, 5).permute(0, 2, 3, 1), persistent=False)
    module.register_buffer("window", module.hidden[1])
    module.plain, module.scale = [torch.randn(2)], os.urandom(4).hex()
    x = torch.randn(4, 6)
    return Workload(module, Inputs((x.T, x[1]), {"ids": torch.arange(3)}))


def test_a_snapshot_keeps_ties_views_strides_and_plain_attributes_through_a_cast(tmp_path):
    built, rebuilt = unseeded(), unseeded()
    assert snapshot.fingerprint(built) != snapshot.fingerprint(rebuilt)
    snapshot.cast(built, torch.bfloat16)
    snapshot.save_snapshot(built, tmp_path / "snapshot.pt")
    snapshot.load_snapshot(rebuilt, tmp_path / "snapshot.pt", "cpu")
    module, (transposed, row) = rebuilt.module, rebuilt.inputs.fresh().args
    assert snapshot.fingerprint(built) == snapshot.fingerprint(rebuilt)
    assert module.head.weight is module.table.weight
    assert module.hidden.stride() == (60, 5, 1, 20) and transposed.stride() == (1, 6)
    assert module.window.data_ptr() == module.hidden[1].data_ptr()
    assert row.data_ptr() == transposed[:, 1].data_ptr()
    assert module.scale == built.module.scale and module.plain[0].dtype == torch.bfloat16
    assert rebuilt.inputs.kwargs["ids"].dtype == torch.int64


@dataclass(frozen=True)
class Pair:
    left: object
    right: object


nested = st.recursive(
    st.none() | st.integers(0, 9) | st.integers(0, 9).map(torch.tensor),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
        | st.builds(Pair, inner, inner)
    ),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(nested)
def test_mapping_reaches_each_tensor_in_order_and_leaves_the_original_alone(value):
    before = [int(t) for t in tensors(value)]
    mapped = map_tensors(value, lambda t: t + 1)
    assert [int(t) - 1 for t in tensors(mapped)] == before == [int(t) for t in tensors(value)]
    assert [name for name, _ in leaves(mapped)] == [name for name, _ in leaves(value)]
