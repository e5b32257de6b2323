"""What gcsfs and s3fs add to fsspec's interface.

`common` has the methods that every warmfs filesystem offers. gs:// adds those in `gcsfs`, and s3://
those in `s3fs`. docs/migrating.md lists what differs from the originals.
"""
