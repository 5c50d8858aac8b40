import dataclasses

import pytest

import autopar as ap

TEXT = """# Our cluster
flops = "989 TFLOP/s"
memory_bytes = "80 GB"
memory_bandwidth = 3.35e12
link_bandwidth = "450 GB/s"
link_latency = "1 us"
"""
SITE = ap.Hardware(
    flops=9.89e14, memory_bytes=80e9, memory_bandwidth=3.35e12, link_bandwidth=4.5e11, link_latency=1e-6, name="site"
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "site.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ap.Hardware.load(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT, TEXT.upper(), TEXT.lower(), TEXT.replace("_b", "-b"), TEXT.replace("_b", "B"), "[Hardware]\n" + TEXT),
        *(TEXT.replace("\n", "\r\n"), TEXT.encode("utf-8-sig"), TEXT.encode("utf-16")),
        TEXT.replace("us", "\N{MICRO SIGN}s").encode("cp1252"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
    ],
    ids=range(11),
)
def test_spellings_of_one_file(load, content):
    assert load(content) == SITE


def test_starts_from_a_preset(load):
    loaded = load('overlap = "50%"\ntorus = "4x4x8"\nisland_size = "64"\npreset = "V5P"')
    assert loaded == ap.Hardware.preset("tpu-v5p", overlap=0.5, torus=(4, 4, 8), island_size=64, name="site")


def test_every_field_can_be_given(load):
    hardware = ap.Hardware.preset("tpu-v4", island_size=64)
    figures = dataclasses.asdict(hardware) | {"torus": list(hardware.torus)}
    assert load("\n".join(f"{key} = {value!r}" for key, value in figures.items())) == hardware


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace("link_bandwidth", "link_bandwith"), "'link_bandwith'; did you mean 'link_bandwidth'"),
        (TEXT.replace('"80 GB"', "80 GB"), "line 3.*'memory_bytes = 80 GB'.*quotes"),
        (TEXT.replace("GB", "XB"), "(?s)memory_bytes: .*link_bandwidth: "),
        (TEXT + "FLOPS = 1", "flops is given twice"),
        (TEXT + "overlap = 50", "overlap must be a share"),
        ('preset = "h101"', "'h101'; use one of"),
        ("", "lacks flops, memory_bytes"),
    ],
    ids=range(7),
)
def test_a_fault_is_named_with_the_file(load, content, message):
    with pytest.raises(ap.PlanError, match=message) as caught:
        load(content)
    assert "site.toml" in str(caught.value)
