import random
import zlib

import google_crc32c
import pytest

from warmfs._util.checksums import CRCS

CHECK_VALUES = {"crc32c": 0xE3069283, "crc32": 0xCBF43926, "crc64nvme": 0xAE8B14860A799888}


@pytest.mark.parametrize("name", CRCS)
def test_the_standard_check_value(name):
    assert CRCS[name].extend(b"123456789", 0) == CHECK_VALUES[name]
    assert CRCS[name].extend(b"", 0) == 0


@pytest.mark.parametrize("name", CRCS)
@pytest.mark.parametrize("size", [0, 1, 16_128, 16_129, 256 << 10, (3 << 20) + 1])
def test_parts_extend_and_combine_to_the_whole(name, size):
    crc, data = CRCS[name], random.Random(size).randbytes(size + 77)
    whole = 0
    for start in range(0, len(data), 1000):
        whole = crc.extend(data[start : start + 1000], whole)
    if reference := {"crc32": zlib.crc32, "crc32c": google_crc32c.value}.get(name):
        assert whole == reference(data)
    first = crc.extend(data[:77], 0)
    for rest in (data[77:], bytearray(data[77:]), memoryview(data)[77:]):
        assert crc.extend(rest, first) == whole
        assert crc.combine(first, crc.extend(rest, 0), size) == whole
        assert crc.combine(0, whole, len(data)) == whole
