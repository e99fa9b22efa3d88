"""Which save a load takes when the ranks' directories do not all hold the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcp_ext import CheckpointNotFoundError, CorruptCheckpointError, UnfinishedCheckpointError
from dcp_ext.load.dispatch import RankView, choose_save

OLD, NEW = "0" * 32, "1" * 32


def found(save_id, *, marker_of=None, url="/step", **more):
    files = frozenset([f".saving-{marker_of}"] if marker_of else [])
    return RankView(host="node", url=url, save_id=save_id, files=files, **more)


def test_a_rank_with_an_empty_disk_gets_the_others_save():
    assert choose_save([found(None), found(OLD)]) == OLD


def test_where_no_rank_finds_one_the_first_ranks_reason_is_raised():
    with pytest.raises(UnfinishedCheckpointError, match="still saving"):
        choose_save([found(None, absence=UnfinishedCheckpointError("still saving")), found(None)])


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.sampled_from([-1e6, 1e6]))
def test_after_a_crash_between_commits_the_new_save_loads_whatever_the_clocks_say(commits, age):
    views = [found(NEW, created=age) if done else found(OLD, marker_of=NEW) for done in commits]
    assert choose_save(views) == (NEW if any(commits) else OLD)


def test_of_two_saves_that_are_both_whole_the_later_loads():
    views = [found(OLD, marker_of=NEW, created=1), found(NEW, marker_of=OLD, created=2)]
    assert choose_save(views) == choose_save(views[::-1]) == NEW


def test_a_fallback_with_another_save_is_not_mixed_in():
    assert choose_save([found(NEW, from_fallback=True, created=2), found(OLD, created=1)]) == OLD


@pytest.mark.parametrize(("url", "advice"), [("/step", "Remove the stale"), ("/b", "no_dist=True")])
def test_unrelated_saves_are_refused_with_advice(url, advice):
    with pytest.raises(CorruptCheckpointError, match=f"{OLD}.*{NEW}.*{advice}"):
        choose_save([found(OLD), found(NEW, url=url)])


def test_ranks_that_each_committed_alone_load_their_own_part_only_where_they_saved():
    views = [
        found(OLD, uncoordinated_ranks=frozenset([0])),
        found(NEW, uncoordinated_ranks=frozenset([1])),
    ]
    assert choose_save(views) is None
    with pytest.raises(CheckpointNotFoundError, match="do not see their own part"):
        choose_save(views[::-1])
