"""What the parent can ask of a worker, one module for each module of handlers."""
