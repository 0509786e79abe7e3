"""The benchmark. Run it with ./dev bench."""
