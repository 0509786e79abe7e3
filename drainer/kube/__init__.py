"""Talking to Kubernetes: requests, watches, the Lease, Events, and drainer's own writes."""
