"""The scheduler decides which request computes where and when.

Events and the time go in, and plans come out.
"""
