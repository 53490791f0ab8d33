import random

from embedckpt.common.ranges import as_slice, ceil_div, intersect, positions, round_up, split


def random_ranges(seed, count):
    rng = random.Random(seed)
    return [range(rng.randint(0, 30), rng.randint(0, 120), rng.randint(1, 12)) for _ in range(count)]


def test_intersection_and_positions_agree_with_sets():
    for a, b in zip(random_ranges(0, 3000), random_ranges(1, 3000), strict=True):
        both = intersect(a, b)
        assert list(both) == sorted(set(a) & set(b))
        assert list(positions(both, a)) == [a.index(value) for value in both]


def test_intersection_of_huge_ranges():
    assert intersect(range(3, 2**40, 65_521), range(3, 2**40, 65_536)) == range(3, 2**40, 65_521 * 65_536)


def test_pieces_and_slices_hold_the_same_ids():
    for most, ids in enumerate(random_ranges(2, 60), 1):
        pieces = list(split(ids, most))
        assert [value for piece in pieces for value in piece] == list(ids) == list(range(120))[as_slice(ids)]
        assert all(0 < len(piece) <= most for piece in pieces)


def test_rounding_is_exact_beyond_float_precision():
    assert [round_up(n, 8) for n in (0, 1, 8, 9)] == [0, 8, 8, 16]
    assert ceil_div(2**60 + 1, 2) == 2**59 + 1
