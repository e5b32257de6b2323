"""Makes one tree equal to another, and sends only what differs.

`listing` lists both trees, and `plan` decides from the listings alone. `compare` reads the files
that the listings cannot tell apart, and `journal` remembers the answers. `run` joins them.

Times are never evidence. They come from different clocks, a store's time is that of the upload,
and a source can be replaced by an older file.
"""
