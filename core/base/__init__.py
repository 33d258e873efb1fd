"""Errors, files, text, statistics and notices. Nothing here knows of models or compilers."""
