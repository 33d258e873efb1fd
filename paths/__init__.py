"""Ways to compile and call a workload, one a file. docs/contributing.md shows how to add one."""
