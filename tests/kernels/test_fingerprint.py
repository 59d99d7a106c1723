from autotune_kernels.fingerprint import hash_sources, kernel_hash
from autotune_kernels.registry import FAMILIES


def hash_of(folder, kernel="y = f(1)", piece="def f(x): return x"):
    (folder / "kernel.py").write_text(f"from autotune_kernels.gpu.piece import f\n{kernel}\n")
    (folder / "piece.py").write_text(piece)
    return hash_sources(folder, "kernel")


def test_comments_docstrings_and_layout_do_not_count(tmp_path):
    reworded = hash_of(tmp_path, "# why\ny = f(\n    1,\n)", 'def f(x):\n    """Doc."""\n    return x')
    assert reworded == hash_of(tmp_path)


def test_code_counts_in_the_kernel_and_in_what_it_imports(tmp_path):
    hashes = [
        hash_of(tmp_path),
        hash_of(tmp_path, "y = f(2)"),
        hash_of(tmp_path, piece="def f(x): return -x"),
    ]
    assert len(set(hashes)) == 3


def test_each_family_has_its_own():
    assert len({kernel_hash(kernel) for kernel in FAMILIES}) == len(FAMILIES)
