"""Source that is handed to users as it stands, and so imports nothing of crosspath's."""

from pathlib import Path


def source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
