"""Estimates the GPU programs' times from what XLA's compiler makes of them. It needs no GPU, and measures nothing."""
