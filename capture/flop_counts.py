"""How FLOPs are counted, whichever compiler holds the op."""

import math
import re
from collections.abc import Sequence

# Adds, multiplies and calls of a function such as exp, for each element.
_FLOPS_AN_ELEMENT = {
    r"(safe)?(log)?softmax|preparesoftmaxonline": 5,
    r"(fused)?rmsnorm|simplifiedlayernorm": 4,
    r"(native)?(layer|group|instance)norm|skip(simplified)?layernorm": 7,
    r"(native|cudnn)?batchnorm": 2,
    r"varmean|var$|std$|linalgvectornorm": 3,
    r"(reduce)?(sum|mean|prod|a?max|a?min|any|all|argmax|argmin)$|cum(sum|prod)$": 1,
    r"(adaptive|global)?(max|avg|average)pool|maskedfill|where$|gelu|silu": 1,
}


class UnknownSize(Exception):
    """A size depends on data, so the work cannot be counted ahead."""


def flops_an_element(op: str) -> int | None:
    """For ops that are not plainly pointwise, by their name in ATen or in ONNX."""
    name = op.lower().replace("_", "")
    return next((n for pattern, n in _FLOPS_AN_ELEMENT.items() if re.match(pattern, name)), None)


def attention(shapes: Sequence[Sequence[int]], causal: bool, backward: bool = False) -> int:
    """For query, key and value shapes that end in [seq, head size]. Masked pairs are skipped."""
    query, key, value = shapes
    queries, keys = query[-2], key[-2]
    square = min(queries, keys)
    pairs = square * (square + 1) // 2 + (queries - square) * keys if causal else queries * keys
    forward = 2 * math.prod(query[:-2]) * pairs * (query[-1] + value[-1])
    # The backward pass has five matmuls, the scores again among them, to the forward's two.
    return forward * 5 // 2 if backward else forward


def total(parts: Sequence[int | None]) -> int | None:
    return None if None in parts else sum(filter(None, parts))
