"""Puts the system's free memory into the same state before each trial that takes gigabytes of it."""

from __future__ import annotations

import mmap

import numpy


def huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def freshen(size: int) -> None:
    """Takes a little more than that much, and frees it again.

    A virtual machine may hand memory that has been free for a few seconds back to its host. Whichever trial takes it
    next then waits several times as long, so the order of the trials would decide the result.
    """
    with huge_pages(size + size // 8) as memory:
        numpy.frombuffer(memory, numpy.uint8)[:: mmap.PAGESIZE] = 1
