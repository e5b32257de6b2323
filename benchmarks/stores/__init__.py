"""The servers that rows run against, behind one interface."""

from benchmarks.model import Setting
from benchmarks.stores.azure import SimulatedAzure
from benchmarks.stores.base import Store
from benchmarks.stores.hub import SimulatedHub
from benchmarks.stores.minio import Minio
from benchmarks.stores.nginx import Nginx
from benchmarks.stores.simulated import Simulated


def start(setting: Setting) -> Store:
    """Raises `Missing` if the server cannot run here."""
    if setting.store == "azure":
        return SimulatedAzure(setting.link, setting.tls)
    if setting.store == "hf":
        return SimulatedHub(setting.link, setting.tls)
    if setting.server == "simulated":
        return Simulated(setting.link, setting.tls)
    return Nginx() if setting.server == "nginx" else Minio()
