"""Whether a result is right. It uses torch, and knows nothing of processes."""
