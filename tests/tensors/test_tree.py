"""The tree walker, compared with torch's own and with DCP's flattening."""

import collections

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.utils._pytree import tree_leaves, tree_map_only

from dcp_ext.tensors.tree import flattened, leaves, mapped, rebuilt, reduce_tree, value_at, walk


def trees(*sequences):
    def containers(inner):
        lists = st.lists(inner, min_size=1, max_size=3)
        named = st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
        return st.one_of(named, *(lists.map(kind) for kind in sequences))

    values = st.integers(0, 9) | st.builds(torch.zeros, st.just(1))
    return st.recursive(values, containers, max_leaves=8).map(lambda tree: {"root": tree})


@given(trees(list, tuple))
def test_a_walk_meets_each_leaf_in_order_and_each_node_at_its_path(tree):
    assert [id(value) for _, value in leaves(tree)] == list(map(id, tree_leaves(tree)))
    assert all(value_at(tree, path) is value for path, value, _ in walk(tree))


@given(trees(list, tuple))
def test_a_fold_can_copy_a_tree_and_mapping_changes_only_what_is_wanted(tree):
    assert reduce_tree(tree, lambda _, value: value, rebuilt) == tree
    assert mapped(tree, lambda *_: "seen") == tree_map_only(torch.Tensor, lambda _: "seen", tree)


@given(trees(list))
def test_dotted_keys_are_dcps(tree):
    assert flattened(tree) == flatten_state_dict(tree)[0]


def test_mapping_keeps_kinds_and_versions_and_shares_what_it_does_not_change():
    pair = collections.namedtuple("Pair", "tensor plain")(torch.ones(1), [1])
    state = torch.nn.BatchNorm1d(1).state_dict() | {"pair": pair}
    state._metadata = {"": {"version": 2}}
    result = mapped(state, lambda path, _: path)
    assert (result._metadata, result["pair"].tensor) == (state._metadata, ("pair", 0))
    assert result["pair"].plain is pair.plain
