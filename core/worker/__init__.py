"""What every worker process has: its server, the builder and the runner."""
