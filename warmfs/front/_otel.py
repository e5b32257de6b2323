"""`warmfs.stats()` as OpenTelemetry metrics. They are read on collection, so reads pay nothing."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from warmfs._core.runtime import stats
from warmfs._stats import COUNTER_NAMES, Stats

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider


def export_metrics(meter_provider: "MeterProvider | None" = None, *, job: bool = False) -> None:
    """Report this process's counters to a meter provider, by default the global one.

    Each counter of `stats()` becomes `warmfs.<name>`, with the attribute `backend`.
    `warmfs.cached_bytes` and `warmfs.max_bytes` are gauges for the whole process. `job` includes
    the processes below this one, as in `stats`.
    """
    try:
        from opentelemetry.metrics import Observation, get_meter
    except ImportError as error:
        raise ImportError("metrics need OpenTelemetry: pip install opentelemetry-api") from error

    latest: Stats | None = None
    served: set[str] = set()

    def snapshot(name: str) -> Stats:
        """The stats of this collection. A name that is asked for again starts a new collection."""
        nonlocal latest
        if latest is None or name in served:
            latest = stats(job=job)
            served.clear()
        served.add(name)
        return latest

    def by_backend(name: str, options: object) -> list[Observation]:
        return [
            Observation(getattr(counters, name), {"backend": backend})
            for backend, counters in snapshot(name).backends.items()
        ]

    def overall(name: str, options: object) -> list[Observation]:
        return [Observation(getattr(snapshot(name), name))]

    meter = get_meter("warmfs", version("warmfs"), meter_provider)
    instruments: list[tuple[Callable[..., Any], Callable[..., Any], tuple[str, ...]]] = [
        (meter.create_observable_counter, by_backend, COUNTER_NAMES),
        (meter.create_observable_gauge, overall, ("cached_bytes", "max_bytes")),
    ]
    for create, observe, names in instruments:
        for name in names:
            unit = "By" if "bytes" in name else "s" if "seconds" in name else ""
            create(f"warmfs.{name}", [partial(observe, name)], unit)
