"""The back end for NVIDIA GPUs. Triton does all the arithmetic; torch only holds and copies memory.

Triton compiles one binary for each combination of types, constants and alignments, and may group
sums differently in each. So nothing that selects a binary may depend on the batch, and row counts
are marked `do_not_specialize`. The one exception, matmul's tile, is explained there.
"""
