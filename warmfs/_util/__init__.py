"""Small tools that every layer uses. They know nothing of files or stores."""
