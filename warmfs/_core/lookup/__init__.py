"""What `Store.lookup` works with: stat entries, their shared records, and loading a missing one."""
