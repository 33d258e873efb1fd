"""Where `flex_attention` hands over to its own kernel, so that plain ops can stand there."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.nn.attention import flex_attention

from crosspath.capture.internals.patching import TorchInternalsChanged


@contextlib.contextmanager
def computed_by(attend: Callable[..., Any]) -> Iterator[None]:
    """`attend` takes query, key, value, score_mod, mask_mod and scale.

    It returns the output, and each row's log-sum-exp and largest score, both in base 2.
    """

    def operator(q: Any, k: Any, v: Any, score: Any, mask: Any, scale: Any, *_: Any) -> Any:
        return attend(q, k, v, score, mask[-1], scale)

    changes: Any = {"flex_attention_hop": operator, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True}
    if moved := changes.keys() - vars(flex_attention).keys():
        raise TorchInternalsChanged(f"flex_attention.{min(moved)}")
    with mock.patch.multiple(flex_attention, **changes):
        yield
