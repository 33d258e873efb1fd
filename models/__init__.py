"""Reference blocks, one a file. Any file here with a `build` function is one."""
