import pytest

import autopar as ap
from autopar.search.mesh_shapes import candidate_meshes


def shapes(devices, chip, **changes):
    return [mesh.shape for mesh in candidate_meshes(devices, ap.Hardware.preset(chip, **changes))]


@pytest.mark.parametrize("chip", ["cpu", "h100", "v5e", "v5p"])
def test_any_count_gets_a_short_list(chip):
    for devices in (*range(1, 100), 384, 4096, 8960):
        meshes = candidate_meshes(devices, ap.Hardware.preset(chip))
        assert 1 <= len(set(meshes)) == len(meshes) <= (3 if devices <= 8 else 6)
        assert all(mesh.size == devices and mesh.dim_names == ("x", "y", "z")[: mesh.ndim] for mesh in meshes)
        assert devices == 1 or all(min(mesh.shape) > 1 for mesh in meshes)


@pytest.mark.parametrize("devices", [1, 2, 13, 4093])
def test_a_prime_gets_a_line(devices):
    assert shapes(devices, "h100") == shapes(devices, "v5p") == [(devices,)]


def test_one_island_needs_neither_mirror_images_nor_a_third_axis():
    assert shapes(8, "h100") == [(4, 2)]
    assert shapes(64, "v5p") == [(16, 4), (8, 8), (32, 2)]
    assert sorted(inner for _, inner in shapes(4096, "v5p")) == [2, 4, 8, 16, 32, 64]


def test_the_innermost_axis_stays_in_a_node():
    assert shapes(4096, "h100") == [(512, 8), (1024, 4), (2048, 2), (256, 2, 8), (128, 4, 8), (64, 8, 8)]
    assert shapes(12, "h100") == [(3, 4), (6, 2)]


def test_slices_get_an_axis_of_their_own():
    assert shapes(128, "v5p", island_size=64) == [(2, 16, 4), (2, 8, 8), (2, 32, 2)]


@pytest.mark.parametrize("devices", [0, -8, 2.0, True])
def test_a_bad_count(devices):
    with pytest.raises(ap.SpecError, match="whole number of devices"):
        shapes(devices, "cpu")
