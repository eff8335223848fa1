"""All that is tuned for one platform: Triton kernels for GPUs, and hand-written gradients.

The Triton kernels need Python 3.12, so their modules are imported only where they are used.
"""

# Names for results that a layer's backward pass may keep instead of computing them again.
COSTLY = "costly"  # kept when recomputation is off
ATTENDED = "attended"  # the tree kernel's, kept with `model.keep_attention` too
