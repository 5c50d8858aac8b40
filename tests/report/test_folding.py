from autopar.report.folding import fold


def labels(paths, details=None):
    return [(group.label, group.mirrors) for group in fold(paths, details or [0] * len(paths))]


def test_layers_fold_where_their_details_agree():
    paths = [f"p/layer_{i}/w" for i in (0, 1, 10, 2, 3)]
    assert labels(paths, "aaaba") == [("p/layer_{0..1,3,10}/w", None), ("p/layer_2/w", None)]


def test_a_label_claims_no_leaf_that_it_does_not_hold():
    paths = ["p/0/fc1", "p/0/fc2", "p/1/fc1", "p/1/fc2"]
    assert labels(paths) == [("p/{0..1}/fc{1..2}", None)]
    assert [label for label, _ in labels(paths, "aaab")] == ["p/{0..1}/fc1", "p/0/fc2", "p/1/fc2"]


def test_moments_fold_into_the_tree_that_they_mirror():
    paths = ["p/a", "p/b", "opt/count", "opt/mu/a", "opt/mu/b", "opt/nu/a", "opt/nu/b"]
    assert labels(paths, "abcabab")[2:] == [("opt/count", None), ("opt/mu/*", "p"), ("opt/nu/*", "p")]
    assert labels(paths, "abcxyxy")[3:] == [("opt/mu/a", None), ("opt/mu/b", None), ("opt/nu/*", "opt/mu")]


def test_trees_mirror_each_other_inside_one_argument():
    paths = ["state/opt/mu/a", "state/opt/mu/b", "state/params/a", "state/params/b", "state/step"]
    assert labels(paths, "ababc")[:2] == [("state/opt/mu/*", "state/params"), ("state/params/a", None)]


def test_layers_are_not_mirrors():
    assert labels(["p/0/a", "p/0/b", "p/1/a", "p/1/b"], "abab") == [("p/{0..1}/a", None), ("p/{0..1}/b", None)]


def test_no_leaves():
    assert fold([], []) == []
