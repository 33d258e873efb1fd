"""`tune -- COMMAND`: tunes the components of a whole program, and swaps the winners in."""
