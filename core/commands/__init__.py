"""One module or package a command. Each is found by `registry.all_commands`."""
