"""Names and directories: listing, removing, copying and moving."""
