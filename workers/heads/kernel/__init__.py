"""Kernel ridge regression for all labels from one shared factorization."""

from workers.heads.kernel.head import KernelHead

__all__ = ["KernelHead"]
