"""Mixers: the part of a block through which one position affects another."""
