"""The OpenTelemetry instruments, through the SDK's in-memory reader."""

import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import warmfs


def collect(reader):
    (resource,) = reader.get_metrics_data().resource_metrics
    return {
        (metric.name, metric.unit, point.attributes.get("backend")): point.value
        for metric in resource.scope_metrics[0].metrics
        for point in metric.data.data_points
    }


def test_metrics_follow_the_counters_of_each_backend(server, fs, tmp_path):
    provider = MeterProvider([reader := InMemoryMetricReader()])
    warmfs.configure(max_bytes="64MiB")
    warmfs.export_metrics(provider)
    server.put("bucket", "a", bytes(5000))
    (tmp_path / "b").write_bytes(bytes(70))
    fs.cat_file("bucket/a")
    warmfs.open(tmp_path / "b").read()
    first = collect(reader)
    fs.cat_file("bucket/a")
    second = collect(reader)
    provider.shutdown()

    assert first["warmfs.bytes_served", "By", "gs"] == 5000
    assert second["warmfs.bytes_served", "By", "gs"] == 10000
    assert second["warmfs.bytes_fetched", "By", "gs"] == 5000
    assert second["warmfs.bytes_served", "By", "file"] == 70
    assert second["warmfs.hits", "", "gs"] == 1
    assert second["warmfs.wait_seconds", "s", "gs"] > 0
    assert second["warmfs.max_bytes", "By", None] == 64 << 20
    assert second["warmfs.cached_bytes", "By", None] >= 5000


def test_without_opentelemetry_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.metrics", None)
    with pytest.raises(ImportError, match="pip install opentelemetry-api"):
        warmfs.export_metrics()
