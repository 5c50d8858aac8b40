import os

import jax.numpy as jnp
import pytest

from autopar import CheckpointError, checkpoint
from autopar.checkpoint.storage import open_folder


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("remote", [False, True])
def test_the_last_steps_are_kept(tmp_path, remote, background):
    root = f"memory://{tmp_path.name}/run" if remote else tmp_path / "run"
    with checkpoint.Manager(root, keep=2) as manager:
        assert (manager.latest(), manager.steps()) == (None, [])
        for step in (0, 9, jnp.int32(10), 10**9):
            manager.save(step, {"n": int(step)}, info={"step": step}, background=background)
    assert open_folder(root).names() == ["step-00000010", "step-1000000000"]
    assert checkpoint.Manager(root).steps() == [10, 10**9]
    assert checkpoint.load(manager.path(manager.latest())) == {"n": 10**9}


def test_partial_and_damaged_steps_are_passed_over_and_do_not_count(tmp_path):
    manager = checkpoint.Manager(tmp_path, keep=None)
    for step in range(5):
        manager.save(step, step)
    os.remove(manager.path(4) + "/manifest.json")
    os.truncate(manager.path(3) + "/manifest.json", 100)
    os.truncate(next(tmp_path.glob("*2/*.safetensors")), 10)
    with pytest.warns(UserWarning, match="step [23] is passed over"):
        assert manager.latest() == 1
        checkpoint.Manager(tmp_path, keep=2).save(5, 5)
        assert manager.steps() == [1, 5]
    assert [name[-1] for name in open_folder(tmp_path).names()] == ["1", "2", "3", "5"]


def test_other_peoples_files_stay(tmp_path):
    manager = checkpoint.Manager(tmp_path, keep=1)
    manager.save(1, 1)
    theirs = [tmp_path / "step-00000000", tmp_path / "step-00000001" / "notes.txt"]
    for file in theirs:
        file.touch()
    manager.save(2, 2)
    assert manager.steps() == [2] and sorted(tmp_path.rglob("*"))[:3] == [theirs[0], theirs[1].parent, theirs[1]]


def test_after_a_roll_back_neither_the_new_step_nor_later_ones_go(tmp_path):
    manager = checkpoint.Manager(tmp_path, keep=1)
    for step in (100, 10, 20):
        manager.save(step, step)
    assert manager.steps() == [20, 100]


def test_a_failed_save_removes_nothing(tmp_path):
    manager = checkpoint.Manager(tmp_path, keep=1)
    manager.save(1, 1)
    with pytest.raises(CheckpointError):
        manager.save(2, "text")
    assert manager.steps() == [1]


@pytest.mark.parametrize("bad", [-1, 1.5, True, "3"])
def test_bad_numbers(tmp_path, bad):
    with pytest.raises(CheckpointError, match="keep is"):
        checkpoint.Manager(tmp_path, keep=bad)
    with pytest.raises(CheckpointError, match="a step is"):
        checkpoint.Manager(tmp_path).save(bad, 1)
