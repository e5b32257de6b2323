"""Writing a file, so that only a clean close publishes it."""
