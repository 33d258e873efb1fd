"""Every use of torch's private parts. Each patch is a context manager that undoes itself."""
