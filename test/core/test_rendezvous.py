"""Meetings on a real TCPStore: after a restart, between sibling groups, and at scale."""

import contextlib
import itertools

import pytest

from benchmarks.meetings import attend_together, start_job, start_store, store_operations

pytestmark = [pytest.mark.standalone, pytest.mark.needs("stores_on_threads")]
RANKS = [0, 1, 2]


class Killed(BaseException):
    pass


def die_after(rendezvous, operations):
    """From then on the rank reaches the store no more, so it cleans nothing up."""
    client, left = rendezvous.store, itertools.count(operations, -1)

    class Dying:
        def __getattr__(self, name):
            if next(left) <= 0:
                raise Killed
            return getattr(client, name)

    rendezvous.store = Dying()


@pytest.mark.parametrize("operations", [2, 4, 5, 7, 10, 14, 40])
def test_a_dead_jobs_keys_neither_complete_nor_spoil_a_meeting(operations):
    for absent in RANKS:
        server = start_store()
        dead = start_job(server, RANKS)
        for each in dead:
            die_after(each, operations)
        with contextlib.suppress(Killed):
            for _ in range(5):
                attend_together(dead if operations % 2 else dead[:2], timeout=0.05)
        job = start_job(server, RANKS)
        present = [each for each in job if each.rank != absent]
        assert all(each.missing for each in attend_together(present, timeout=0.1))
        for _ in range(2):
            assert attend_together(job, timeout=20) == [([], {})] * 3


def test_sibling_groups_on_one_store_prefix_do_not_count_each_other():
    server = start_store()
    first, second = start_job(server, [0, 1]), start_job(server, [2, 3])
    assert not any(each.missing for each in attend_together([*first, *second], timeout=20))
    outcomes = attend_together([first[0], second[0]], timeout=0.3)
    assert [each.missing for each in outcomes] == [[1], [3]]


def test_notes_are_read_only_if_they_differ_and_no_key_stays():
    server = start_store()
    job = start_job(server, RANKS)
    keys = server.num_keys()
    for outcome in attend_together(job, timeout=20, note="unit {}"):
        assert [note.compared for note in outcome.notes.values()] == ["unit 0", "unit 1", "unit 2"]
    assert attend_together(job, timeout=20) == [([], {})] * 3
    assert server.num_keys() == keys


@pytest.mark.parametrize("ranks", [16, 64, pytest.param(256, marks=pytest.mark.slow)])
@pytest.mark.parametrize("absent", [0, 1])
def test_a_ranks_store_operations_do_not_grow_with_the_ranks(ranks, absent):
    assert max(each.others for each in store_operations(ranks, absent)) <= 12


def test_a_waiting_rank_polls_less_and_less_often():
    """A slow machine only makes the sleeps longer, and so the polls fewer."""
    job = start_job(start_store(), RANKS)
    assert attend_together(job, timeout=20) == [([], {})] * 3
    job[0].store.polls = 0
    assert attend_together(job[:1], timeout=0.5)[0].missing == [1, 2]
    assert 0 < job[0].store.polls <= 20
