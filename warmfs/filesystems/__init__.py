"""The built-in backends. Each is an ordinary plugin, found through its entry point."""
