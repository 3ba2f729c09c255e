"""What an operator watches: status, metrics, logs, and the HTTP port with its dashboard."""
