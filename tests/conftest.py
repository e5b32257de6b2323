"""Keeps every test on loopback and gives each a fresh warmfs."""

from tests import loopback

loopback.enforce()
