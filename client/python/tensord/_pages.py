"""Asks the kernel whether this process has its own copy of pages of a copy-on-write mapping."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import struct

import numpy as np

# PAGEMAP_SCAN of Linux 6.7, with three of its categories of pages.
_SCAN = 0xC0606610
_SCAN_REQUEST = struct.Struct("12Q")
_OF_A_FILE, _PRESENT, _SWAPPED = 4, 8, 16


def copies_pages_of(begin: int, end: int) -> bool | None:
    """For a range of addresses. None in a sandbox that does not tell."""
    first, after = begin // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)
    try:
        table = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            return _scan(table, first, after)
        except OSError:
            return _read(table, first, after)
        finally:
            os.close(table)
    except OSError:
        return None


def _scan(table: int, first: int, after: int) -> bool:
    """It takes a huge page in one step, and stops at the first page that it finds."""
    region = (ctypes.c_uint64 * 3)()
    where = first * mmap.PAGESIZE, after * mmap.PAGESIZE, 0
    room = ctypes.addressof(region), 1, 1
    # The categories that are inverted, those that a page must all have, those of which it must have one, and those to
    # report.
    wanted = _OF_A_FILE, _OF_A_FILE, _PRESENT | _SWAPPED, _PRESENT
    request = bytearray(_SCAN_REQUEST.pack(_SCAN_REQUEST.size, 0, *where, *room, *wanted))
    return bool(fcntl.ioctl(table, _SCAN, request))


def _read(table: int, first: int, after: int) -> bool:
    pages = np.frombuffer(os.pread(table, 8 * (after - first), 8 * first), dtype=np.uint64)
    # The highest bits are: present, swapped, and a file's page.
    flags = pages >> np.uint64(61)
    return bool(((flags == 0b100) | (flags == 0b010)).any())
