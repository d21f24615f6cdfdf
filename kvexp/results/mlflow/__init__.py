"""The only part that knows MLflow."""
