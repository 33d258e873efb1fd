"""`generate`: text on each path."""
