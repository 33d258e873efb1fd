"""Ways to compile and call a workload, one a file. docs/extending.md shows how to add one."""
