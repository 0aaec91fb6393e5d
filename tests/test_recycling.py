import weakref

import numpy as np

from probode import recycling


def test_memory_returns_only_when_the_last_view_has_gone():
    address = lambda array: array.__array_interface__["data"][0]
    view = recycling.empty(300, 100).T[:1]
    first, other = address(view), recycling.empty(300, 100)
    assert address(other) != first
    del view
    assert address(recycling.empty(310, 100)) == first


def test_a_loan_passes_on_only_when_it_has_gone():
    first = recycling.Loan(np.empty, 5)
    arrays, second = first.arrays, recycling.Loan(np.empty, 5)
    assert second.arrays is not arrays
    del first
    assert recycling.Loan(np.empty, 5).arrays is arrays


def test_large_loans_are_not_kept():
    arrays = weakref.ref(recycling.Loan(np.empty, 2**21).arrays)
    assert arrays() is None
