import numpy as np
from numba.core.dispatcher import Dispatcher

from probode.compilation import entry_point
from probode.field.sparsity import full_pattern
from probode.linalg import factorise


def test_an_entry_point_lends_no_names_to_other_code(monkeypatch):
    """Its copy of a function takes other arguments, so a call from elsewhere would go wrong."""
    monkeypatch.setattr(Dispatcher, "enable_caching", lambda self: None)  # cached code cannot be read

    @entry_point
    def both(first, second):  # too long to be inlined twice
        factorise(first)
        factorise(second)

    matrices = [full_pattern(1).matrix(complex) for _ in range(2)]
    matrices[0].entries[0], matrices[1].entries[0] = 2, 4j
    both(*matrices)
    np.testing.assert_allclose([matrix.entries[0] for matrix in matrices], [0.5, -0.25j])
    lines = both.inspect_llvm(both.signatures[0]).splitlines()
    (definition,) = (line for line in lines if line.startswith("define") and "factorise" in line)
    assert definition.startswith("define private")
