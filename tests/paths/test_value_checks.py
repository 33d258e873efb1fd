"""The flags of a graph that ships are set exactly where eager raises."""

import pytest
import torch
from torch.nn import functional as F

from crosspath.paths.export.value_checks import CheckingValues

TABLE = torch.arange(24.0).view(3, 4, 2)
ROWS, aten = TABLE[0], torch.ops.aten


def written(index):
    table = TABLE.clone()
    table[:, index] = 1
    return table


# Each indexes an axis of 4.
USES = {
    "embedding": lambda i: F.embedding(i, ROWS),
    "aten's embedding": lambda i: aten.embedding.default(ROWS, i),
    "embedding_bag": lambda i: F.embedding_bag(i[None], ROWS),
    "gather by name": lambda i: torch.gather(input=ROWS[:, 0], dim=0, index=i),
    "index_select": lambda i: TABLE.index_select(-2, i),
    "index_fill": lambda i: TABLE.index_fill(1, i, 0),
    "scatter_": lambda i: torch.zeros(4).scatter_(0, i, 1.0),
    "take": lambda i: ROWS[:2].take(i),
    "one_hot": lambda i: F.one_hot(i, 4),
    "cross_entropy": lambda i: F.cross_entropy(ROWS.T[:1], i, ignore_index=-1, reduction="sum"),
    "after None": lambda i: TABLE[None, :, i],
    "after an ellipsis": lambda i: TABLE[..., i, :],
    "after a mask": lambda i: TABLE[torch.tensor([True, False, False]), i],
    "aten's index": lambda i: aten.index.Tensor(TABLE, [None, i]),
    "assignment": written,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_index_is_flagged_if_eager_refuses_it_and_is_otherwise_left_alone(use):
    for index in torch.tensor([-5, -4, -1, 0, 3, 4]).split(1):
        with CheckingValues(["index"], [index]) as checking:
            got = use(index)
        try:
            expected = use(index)
        except (IndexError, RuntimeError):
            assert checking.flags().any(), index
        else:
            assert not checking.flags().any() and got.equal(expected), index
