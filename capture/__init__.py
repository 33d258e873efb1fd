"""Readers that turn what a compiler did into plain records."""
