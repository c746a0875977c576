"""The rule for when plants or plots of different sources are the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from kcotton.datasets.dataset import Photo, normalize_name
from kcotton.datasets.tables.columns import UNIT_ROLES
from kcotton.utils.arguments import format_setting
from kcotton.utils.terminal import format_truncated_list

type _Node = tuple[int, str]
"""The index of a source, and the name of a group in it."""


def link_groups(
    sources: Sequence[Sequence[Photo]], scope: str = "shared"
) -> tuple[list[list[Photo]], list[str]]:
    """Give each plant or plot one group name in every source.

    By default, equal names are one group. A false match only makes a group larger, whereas a
    missed match puts one plant in both training and test. Sources with different design columns
    are compared on the columns that they share. A group keeps the earliest source's name for it.

    Args:
        sources: The photos of each source. For `teach`, the run's and then the new ones.
        scope: The value of `data.group_scope`. With `source`, no group spans two sources.

    Returns:
        The photos of each source, and the notes to print.
    """
    nodes = [{photo.group: photo for photo in photos if photo.group} for photos in sources]
    if sum(map(bool, nodes)) < 2:
        return list(map(list, sources)), []
    if scope == "source":
        names = _assign_unique_names(nodes)
        note = "Each source has its own plants and plots, even where their names are equal."
    else:
        names = _merge_names(nodes)
        source_indices = defaultdict(set)
        for (index, _), name in names.items():
            source_indices[name].add(index)
        shared_names = sorted(name for name, indices in source_indices.items() if len(indices) > 1)
        note = (
            "A plant or plot with the same name in two sources is the same one, and is kept whole"
        )
        note += (
            f": {format_truncated_list(shared_names)}. If they are different ones, add "
            f"{format_setting('data.group_scope', 'source')}."
            if shared_names
            else ". No name is shared."
        )
    renamed_sources = [
        [
            replace(photo, group=names[index, photo.group]) if photo.group else photo
            for photo in source_photos
        ]
        for index, source_photos in enumerate(sources)
    ]
    return renamed_sources, [note]


def _assign_unique_names(nodes: Sequence[dict[str, Photo]]) -> dict[_Node, str]:
    names: dict[_Node, str] = {}
    for index, groups in enumerate(nodes):
        used_keys = set(map(normalize_name, names.values()))
        for group, photo in groups.items():
            name = group
            while normalize_name(name) in used_keys:
                name = f"{photo.source}/{name}"
            names[index, group] = name
    return names


def _merge_names(nodes: Sequence[dict[str, Photo]]) -> dict[_Node, str]:
    """Name each connected component of matching groups after its first node."""
    parents = {
        (index, group): (index, group) for index, groups in enumerate(nodes) for group in groups
    }

    def find_root(node: _Node) -> _Node:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for matches in _find_matches(nodes):
        roots = set(map(find_root, matches))
        parents |= dict.fromkeys(roots, min(roots))
    return {node: find_root(node)[1] for node in list(parents)}


def _find_matches(nodes: Sequence[dict[str, Photo]]) -> Iterator[list[_Node]]:
    """Yield each list of nodes from two sources whose names or design cells are equal."""
    roles = [
        {
            role
            for role in UNIT_ROLES
            if any(getattr(photo.design, role) for photo in groups.values())
        }
        for groups in nodes
    ]
    for first_index, second_index in combinations(range(len(nodes)), 2):
        shared_roles = sorted(roles[first_index] & roles[second_index])
        compare_designs = roles[first_index] != roles[second_index] and {
            "plot",
            "plant",
        }.intersection(shared_roles)
        buckets: dict[object, list[_Node]] = defaultdict(list)
        for index in (first_index, second_index):
            for group, photo in nodes[index].items():
                # A run of several sources may have prefixed its groups with their source's name.
                for name in {group, group.removeprefix(f"{photo.source}/") if not index else group}:
                    buckets[normalize_name(name)].append((index, group))
                cells = [getattr(photo.design, role) for role in shared_roles]
                if compare_designs and all(cells):
                    buckets[tuple(map(normalize_name, cells))].append((index, group))
        yield from (bucket for bucket in buckets.values() if bucket[0][0] != bucket[-1][0])
