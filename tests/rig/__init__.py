"""A real one-node Kubernetes cluster with real HAProxy, and what tests need to drive it."""
