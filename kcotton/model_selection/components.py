"""Joins items into groups, by the connected components of the links between them."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

type Pair = tuple[int, int]


def find_components(item_count: int, links: Sequence[Pair]) -> np.ndarray:
    """Return each item's connected component, numbered in order of their lowest items."""
    starts, ends = np.array(links, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), (starts, ends)), shape=(item_count, item_count))
    return np.asarray(connected_components(graph, directed=False)[1], "int64")


def link_equal_keys(items: Sequence[int], keys: Sequence[Hashable]) -> list[Pair]:
    """Link each item to the first one with its key."""
    first_item_by_key: dict[Hashable, int] = {}
    return [
        (first_item_by_key.setdefault(key, item), item)
        for item, key in zip(items, keys, strict=True)
    ]


def merge_groupings(groupings: Sequence[Sequence[Hashable] | np.ndarray]) -> np.ndarray:
    """Return a group id for each row, shared by rows that any of `groupings` puts together."""
    rows = range(len(groupings[0]))
    links = [link for keys in groupings for link in link_equal_keys(rows, list(keys))]
    return find_components(len(rows), links)
