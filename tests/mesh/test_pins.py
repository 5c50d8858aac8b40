import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar.errors import SpecError
from autopar.mesh.dist_spec import DistSpec
from autopar.mesh.pins import resolve_pin
from autopar.mesh.process_mesh import ProcessMesh, abstract_mesh

MESH = ProcessMesh.from_shape({"dp": 2, "one": 1, "mp": 4})
SHAPE = (16, 17, 4)


def abstract(spec, **sizes):
    return NamedSharding(AbstractMesh(tuple(sizes.values()), tuple(sizes)), spec)


@pytest.mark.parametrize(
    ("spec", "pin"),
    [
        (P(), ((), (), ())),
        (P("mp"), ((2,), (), ())),
        (P(("mp", "dp"), "one"), ((2, 0), (), ())),
        (P(P.UNCONSTRAINED, None, "dp"), (None, (), (0,))),
        (DistSpec(MESH, ["dp", -1, "mp"]), ((0,), (), (2,))),
        (NamedSharding(abstract_mesh(MESH), P("dp", P.UNCONSTRAINED)), ((0,), None, ())),
        (abstract(P("mp"), mp=4, unused=3), ((2,), (), ())),
    ],
    ids=str,
)
def test_pin(spec, pin):
    assert resolve_pin(spec, MESH, SHAPE) == pin


def test_sharding_on_devices():
    assert resolve_pin(NamedSharding(MESH.to_jax(), P(("dp", "mp"))), MESH, SHAPE) == ((0, 2), (), ())


BAD_SPECS = {
    "no axis 'tp'": P("tp"),
    "'dp' is used twice": P("dp", None, "dp"),
    "4 entries, but the array has rank 3": P(None, None, None, "dp"),
    "is for rank 1, but shape": DistSpec(MESH, [0]),
    "dimension 1 has size 17, .* axis 'mp' of size 4 .*split another dimension": P(None, "mp"),
    r"dimension 2 has size 4, .* axes \('dp', 'mp'\) of total size 8": P(None, None, ("dp", "mp")),
    r"pending over mesh axes \['mp'\]": DistSpec(MESH, [-1, -1, -1], ["mp"]),
    r"pending over mesh axes \['dp'\]": P(unreduced={"dp"}),
    "on another mesh": DistSpec(MESH[::-1], [0, -1, -1]),
    r"axis 'dp' of size 8, but the mesh in use is \(dp=2, one=1, mp=4\)": abstract(P("dp"), dp=8),
    "axis 'x' of size 2": abstract(P(("mp", "x")), x=2, mp=4),
    r"a list counts as a subtree, so write P\('dp', None\)": ["dp", None],
    r"write P\('dp'\)": "dp",
    "a spec is a DistSpec, PartitionSpec or NamedSharding, not 0": 0,
}


@pytest.mark.parametrize("message", BAD_SPECS)
def test_bad_spec(message):
    with pytest.raises(SpecError, match=message):
        resolve_pin(BAD_SPECS[message], MESH, SHAPE)


def test_all_uneven_dimensions_are_named_at_once():
    with pytest.raises(SpecError, match=r"dimension 0 has size 3.*dimension 1 has size 5"):
        resolve_pin(P("dp", "mp"), MESH, (3, 5))
