"""The host's work beside the devices, at a small size and at a real run's: `make bench-host`."""
