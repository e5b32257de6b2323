from tests.stores import object_store, store, stores  # noqa: F401
