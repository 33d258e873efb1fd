"""Worker processes, the typed protocol, the machine and progress."""
