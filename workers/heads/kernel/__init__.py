"""Kernel ridge regression for all labels from one shared factorization."""

from labelfleet.workers.heads.kernel.head import KernelHead

__all__ = ["KernelHead"]
