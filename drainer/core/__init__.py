"""Decisions and the values that they are made from. No I/O and no clock: callers pass the time in."""
