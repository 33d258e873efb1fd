"""Whether two runs of a program printed the same."""

import re
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = r"-?\d+\.\d*(?:[eE][-+]?\d+)?|-?\d+[eE][-+]?\d+"
_WORD = re.compile(rf"{_NUMBER}|\w+|\S")
_UNITS = r"(?:[nuµm]?s|secs?|(?:milli)?seconds?|min|minutes?|\w+ ?/ ?s(?:ec)?)\b"
# Times and rates are meant to change, and a swapped part has another node in autograd.
_IGNORED = re.compile(rf"\d[\d.,]*\s?{_UNITS}|grad_fn=<\w+>")


class Printed:
    """What unmodified runs agree on. A word that differs among them is not compared."""

    def __init__(self, texts: Sequence[str], tolerance: float) -> None:
        """The last text counts. One with more or fewer lines, as of a download, is left out."""
        *others, self._lines = map(_lines, texts)
        self._tolerance = tolerance
        alike = [other for other in others if len(other) == len(self._lines)]
        self.is_repeatable = bool(alike)
        # By line: the places of the words that vary, or None if their number does.
        self._varying: list[set[int] | None] = [
            {at for other in same for at in self._differing(other, words)}
            if all(len(other) == len(words) for other in same)
            else None
            for words, *same in zip(self._lines, *alike, strict=True)
        ]

    @property
    def lines(self) -> int:
        """Those that are compared, in whole or in part."""
        return sum(each is not None for each in self._varying) if self.is_repeatable else 0

    @property
    def varying_lines(self) -> int:
        return sum(each != set() or not self.is_repeatable for each in self._varying)

    def difference(self, text: str) -> str | None:
        """It quotes nothing, since the run is stored."""
        lines = _lines(text)
        if not self.is_repeatable:
            return None
        if len(lines) != len(self._lines):
            return f"it printed {len(lines)} lines, and not {len(self._lines)}"
        compared = zip(lines, self._lines, self._varying, strict=True)
        for number, (got, words, varying) in enumerate(compared, 1):
            if varying is not None and (
                len(got) != len(words) or self._differing(got, words) - varying
            ):
                return f"line {number} of what it printed is another"
        return None

    def _differing(self, got: list[str], words: list[str]) -> set[int]:
        pairs = enumerate(zip(got, words, strict=True))
        return {at for at, (a, b) in pairs if a != b and not self._is_close(a, b)}

    def _is_close(self, a: str, b: str) -> bool:
        """Rounding can move a number's last digit."""
        if not (re.fullmatch(_NUMBER, a) and re.fullmatch(_NUMBER, b)):
            return False
        last_digit = 10.0 ** int(min(Decimal(word).as_tuple().exponent for word in (a, b)))
        allowed = max(self._tolerance * abs(float(b)), 1.01 * min(last_digit, 0.1))
        return abs(float(a) - float(b)) <= allowed


def _lines(text: str) -> list[list[str]]:
    """A terminal shows only what follows a line's last carriage return."""
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return [_WORD.findall(_IGNORED.sub("~", line)) for line in shown if line.strip()]
