"""KV-cache compression experiments."""
