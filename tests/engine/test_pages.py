import pytest

from laneway_engine.native.pages import PagePool
from laneway_engine.native.slots import PoolExhausted


@pytest.fixture
def copies():
    return []


@pytest.fixture
def pool(copies):
    pool = PagePool(5, 4, lambda source, target: copies.append((source, target)))
    pool.extend(1, 11)
    return pool


def test_a_fork_shares_full_pages_and_copies_the_last(pool, copies):
    pool.fork(1, 2, 6)
    assert (list(pool.extend(2, 0).pages), copies, pool.used) == ([0, 3], [(1, 3)], 4)
    pool.drop(1)
    assert pool.used == 2
    pool.audit()


def test_a_cut_into_a_shared_page_copies_it(pool, copies):
    pool.fork(1, 2, 8)
    pool.cut(2, 3)
    assert (copies, pool.length(1), pool.length(2)) == ([(0, 3)], 11, 3)
    pool.audit()


def test_freed_pages_are_used_before_untouched_ones(pool):
    pool.cut(1, 4)
    assert sorted(pool.extend(2, 8).pages) == [1, 2]


def test_an_empty_pool_raises(pool):
    with pytest.raises(PoolExhausted):
        pool.extend(2, 9)


def test_the_audit_finds_wrong_owners_behind_right_totals(pool):
    pool.fork(1, 2, 4)
    pool.extend(2, 0).pages[0] = 1
    with pytest.raises(AssertionError, match="owner counts"):
        pool.audit()
