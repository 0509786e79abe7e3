"""drainer holds a pod's termination until every HAProxy replica has drained it."""
