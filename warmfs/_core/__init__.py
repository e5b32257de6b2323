"""The engine: it joins backends to the caches, and knows nothing of fsspec."""
