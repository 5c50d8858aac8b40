import re
from xml.etree import ElementTree

import numpy as np
import pytest

import autopar as ap

MESH = ap.ProcessMesh(np.array([5, 2, 7, 0, 3, 6, 1, 4]).reshape(2, 2, 2), ["a", "b", "c"])


def cells(item):
    """By position in the picture, row-major: the ranks in a cell and their colours."""
    found = []
    for cell in ElementTree.fromstring(item._repr_html_()).iterfind(".//g[title]"):
        ranks = map(int, re.findall(r"\d+", cell.find("title").text))
        found.append(dict(zip(ranks, (path.get("fill") for path in cell.iter("path")), strict=False)))
    return found


def test_a_mesh_shows_its_ranks_in_place_and_in_colours_of_their_own():
    shown = cells(MESH)
    assert tuple(rank for cell in shown for rank in cell) == MESH.process_ids
    assert len({colour for cell in shown for colour in cell.values()}) == MESH.size


@pytest.mark.parametrize(
    "mapping", [[], [-1, -1], ["c"], ["b", "a"], [-1, ("c", "a")], ["c", -1, "a"], ["b", "c", "a"], ["a", -1, -1, -1]]
)
def test_blocks_are_where_jax_puts_them_in_their_devices_colours(mapping):
    spec = ap.DistSpec(MESH, mapping)
    colours = {rank: colour for cell in cells(MESH) for rank, colour in cell.items()}
    holders = {}
    for device, index in spec.sharding().devices_indices_map((8,) * spec.ndim).items():
        holders.setdefault(tuple(part.start or 0 for part in index), {})[device.id] = colours[device.id]
    assert cells(spec) == [holders[start] for start in sorted(holders)]


def test_a_caption_tells_copies_from_a_pending_sum():
    html = ap.DistSpec(MESH, ["a"], partial="b")._repr_html_()
    assert "dimension 0 over a (2); a sum is pending over b (2); copied over c (2)" in html


def test_a_large_mesh_is_abridged_and_keeps_its_last_rank():
    mesh = ap.ProcessMesh.from_shape({"dp": 256, "mp": 16})
    for item in (mesh, ap.DistSpec(mesh, ["mp", "dp"])):
        assert len(item._repr_html_()) < 12_000 and list(cells(item)[-1]) == [4095]
    assert "0 +4095" in ap.DistSpec(mesh, [-1])._repr_html_()
