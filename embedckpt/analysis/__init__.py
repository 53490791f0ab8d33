"""Comparisons, value checks and statistics, window by window. NumPy in, numbers out; no I/O.

Windows may come in any order and from many threads, and no result depends on how they were cut. Copies in other
processes may take some of them: each hands over what it found, and the original takes that over.
"""
