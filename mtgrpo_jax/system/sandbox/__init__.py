"""Episodes' folders, and the sandbox of the programs that work in them."""
