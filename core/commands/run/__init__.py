"""`run`: which path is right, and which is fastest."""
