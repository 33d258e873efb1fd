"""How a model is split, as plain data that the parent can hold."""

from dataclasses import dataclass

SEQUENCE_AXIS = 1


@dataclass(frozen=True)
class Sharding:
    """Names are dotted, from the model itself."""

    ranks: int
    # Whole-number attributes that each rank has a share of, such as a count of heads.
    counts: tuple[str, ...] = ()
    # Linear layers of which each rank makes some of the output features.
    columns: tuple[str, ...] = ()
    # Linear layers of which each rank reads some of the input features. Their results are summed.
    rows: tuple[str, ...] = ()
    # Modules that work on a rank's slice of the sequence, and whose results are gathered.
    # With any, the first input, the first output and the sums of `rows` are such slices too.
    sequence: tuple[str, ...] = ()


def threads_a_rank(threads: int, ranks: int) -> int:
    return max(1, threads // ranks)
