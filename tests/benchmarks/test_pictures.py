from benchmarks import pictures


def test_the_benchmark_runs(capsys):
    pictures.main(["--tiny"])
    assert " kB |" in capsys.readouterr().out
