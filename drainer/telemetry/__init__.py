"""What drainer tells its operator: logs, metrics and traces."""
