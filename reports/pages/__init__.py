"""A page for each command, as blocks that every format renders."""
