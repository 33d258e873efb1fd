"""`--locate`: where a wrong path first leaves the reference."""
