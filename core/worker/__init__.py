"""What runs in a worker process: request handlers, the judge and the clock."""
