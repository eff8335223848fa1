"""The event loop, users' code, child processes, files, signals and secrets."""
