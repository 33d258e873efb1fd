"""The one rule for what is secret. Watched programs import this too, so it needs no package.

A value is secret by its name (`--api-key`, `HF_TOKEN`, `token=`), by its place in a URL, or by its
shape. It is replaced by a short digest, so that runs which differ only in it are still told apart.
"""

import functools
import hashlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw|(token|key|passphrase|credentials?|auth|authorization|cookie|signature"
    r"|(\b|_)(pass|pwd|pat|sig))[_-]?\d*$",
    re.IGNORECASE,
)
_TOKENIZERS_OWN = re.compile(r"(\b|_)(bos|eos|pad|unk|sep|cls|mask|start|stop|end)[_-]token$")
_NOT_TEXT = re.compile(r"[-+]?\d{0,9}\.?\d*(e-?\d+)?|true|false|none", re.IGNORECASE)
_DIGEST = re.compile(r"REDACTED-[0-9a-f]{8}")
_ISSUED_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|A[KS]IA[A-Z0-9]{16}"
    r"|(glpat|sk|xox[abps])-[\w-]{20,}|eyJ[\w-]{10,}\.[\w-]+\.[\w-]+"
    r"|(?<=Bearer )[\w.~+/=-]{8,})"
)
_URL = re.compile(r"""://[^\s"'\\<>]+""")
_URL_USER = re.compile(r"(?<=^://)[^/?#]+(?=@)")
_URL_FIELD = re.compile(r"(?P<name>[\w.-]+)=(?P<value>[^&#]*[^&#,.;:)])")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])(?<![A-Za-z\d])[A-Za-z\d]{20,}")
# In a line for a shell, or in a dict's text.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=(?:(?P<flag>--?[\w.-]+)\s+(?!-)|(?P<name>[\w.-]+)(?:=|["']?:\s*))"""
    r"""(?P<value>'[^']*'|"[^"]*"|[^\s'"&;]+))"""
)
_SHORTEST_SOUGHT = 8
# The secrets that this process has met. They are sought in every text.
_known: set[str] = set()


def redact(text: str, stand_in: Callable[[str], str] | None = None) -> str:
    """For any text that is shown or written."""

    def hidden(secret: str) -> str:
        return secret if _DIGEST.fullmatch(secret) else (stand_in or _digest)(secret)

    def in_field(field: re.Match[str]) -> str:
        name, value = field["name"], field["value"]
        is_secret = _is_secret(name, value) or _RANDOM_RUN.search(value)
        return f"{name}={hidden(value)}" if is_secret else field[0]

    def in_url(url: re.Match[str]) -> str:
        return _URL_FIELD.sub(in_field, _URL_USER.sub(lambda user: hidden(user[0]), url[0]))

    if len(text) < _SHORTEST_SOUGHT:
        return text
    text = _URL.sub(in_url, text)
    # The longest first, since one can hold another.
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, hidden(secret)) if secret in text else text
    return _ISSUED_TOKEN.sub(lambda token: hidden(token[0]), text)


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For `--set` values and the like. Those that hold no secret keep their types."""
    redacted = dict(settings)
    for name, value in settings.items():
        text = str(value)
        if (hidden := _redact_value(str(name), text)) != text:
            redacted[name] = hidden
    return redacted


def redact_command(words: Sequence[str]) -> list[str]:
    redacted = []
    for before, word in itertools.pairwise(["", *words]):
        name, equals, value = word.partition("=")
        if re.fullmatch(r"--?[\w.-]+", before) and word[:1] != "-" and _is_secret(before, word):
            redacted.append(_redact_value(before, word))
        elif equals and re.fullmatch(r"[\w.+-]+", name):
            redacted.append(f"{name}={_redact_value(name, value)}")
        else:
            redacted.append(_redact_value("", word))
    return redacted


def redact_command_line(line: str) -> str:
    try:
        words = shlex.split(line)
    except ValueError:
        return _redact_value("", line)
    redacted = redact_command(words)
    return line if redacted == words else shlex.join(redacted)


def learn_settings(settings: Mapping[str, Any]) -> None:
    """From now on, their secrets are sought in every text."""
    redact_settings(settings)


def learn_arguments(words: Sequence[str]) -> None:
    redact_command(words)


def learn_environment() -> None:
    """Again before each use that matters, since a program can load a .env file as it runs."""
    for name, value in list(os.environ.items()):
        if _is_secret(name, value):
            _learn(name, value)


def _redact_value(name: str, value: str) -> str:
    if _is_secret(name, value) or _RANDOM_RUN.fullmatch(value):
        _learn(name, value)
        return _digest(value)
    value = redact(value)
    # From the end, so that the places of the others stay.
    for found in reversed(list(_NAMED_VALUE.finditer(value))):
        inner, own = found["flag"] or found["name"], found["value"].strip("'\"")
        if _is_secret(inner, own):
            _learn(inner, own)
            start = found.start("value")
            value = value[:start] + value[start:].replace(own, _digest(own), 1)
    return _RANDOM_RUN.sub(lambda run: _digest(run[0]), value)


def _is_secret(name: str, value: str) -> bool:
    if not value or _DIGEST.fullmatch(value) or _TOKENIZERS_OWN.search(name):
        return False
    is_password = "passw" in name.lower()
    return is_password or bool(_SECRET_NAME.search(name) and not _NOT_TEXT.fullmatch(value))


def _learn(name: str, value: str) -> None:
    """Not what is likely to turn up elsewhere with another meaning, as `--sort-key length` does."""
    is_word = re.fullmatch(r"[a-z]{,11}|\d+", value)
    is_field = name.lower().endswith("key") and re.fullmatch(r"[a-z_.]+\d{,2}[a-z_.]*", value)
    is_file = value.startswith("/") and os.path.exists(value)  # noqa: PTH110
    if len(value) >= _SHORTEST_SOUGHT and not (is_word or is_field or is_file):
        _known.update([value, json.dumps(value)[1:-1], repr(value)[1:-1]])


@functools.lru_cache(maxsize=1024)
def _digest(secret: str) -> str:
    """Slow to make and short, so that it is of little use in guessing a password."""
    data = secret.encode(errors="backslashreplace")
    digest = hashlib.pbkdf2_hmac("sha256", data, b"crosspath", 100_000).hex()[:8]
    return f"REDACTED-{digest}"
