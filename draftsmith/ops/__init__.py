"""Attention kernels, matmuls, losses and compilation. They know no algorithm."""
