from tests.stores import fresh_warmfs, store, stores  # noqa: F401
