"""What the server tells its operator: metrics, a log line for each request, and advice. None of it needs Triton."""
