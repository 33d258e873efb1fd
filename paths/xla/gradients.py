"""A lowered model's training step, by `jax.vjp`."""

from collections.abc import Sequence
from typing import Any

import jax

from crosspath.paths.exported import Signature
from crosspath.paths.xla.lowering import Lowering
from crosspath.paths.xla.table import Array


def training_step(
    lowering: Lowering,
    signature: Signature,
    trained: Sequence[Sequence[int]],
    arrays: Sequence[Array],
    cotangents: Sequence[Array],
    key: Any,
) -> list[Array]:
    """The gradients, then the outputs.

    `arrays` are the weights and then the inputs. `trained` has, for each thing that needs a
    gradient, its positions among them: several, for a tied weight.
    """
    count = len(lowering.weights)

    def forward(sources: list[Array]) -> tuple[list[Array], list[Array]]:
        given = list(arrays)
        for source, positions in zip(sources, trained, strict=True):
            for position in positions:
                given[position] = source
        outputs = lowering(given[:count], given[count:], key)
        return [outputs[signature.output_names.index(name)] for name in signature.seeded], outputs

    _, backward, outputs = jax.vjp(forward, [arrays[at[0]] for at in trained], has_aux=True)
    return [*backward(list(cotangents))[0], *outputs]
