"""The one judge and the one clock that every path is held to."""
