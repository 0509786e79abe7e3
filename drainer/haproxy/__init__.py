"""Talking to HAProxy: its replies, the ways to reach it, one replica, and all of them together."""
