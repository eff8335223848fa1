"""`mtgrpo draft`: a model looks at a server's tools, and writes tasks and a rubric for them."""
