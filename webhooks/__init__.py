"""What the API server and the kubelet call: admission webhooks and the stop gate."""
