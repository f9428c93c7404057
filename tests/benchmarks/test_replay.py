from benchmarks.replay import Group, Setting, pick_by_other_seeds, slowdown


def setting(size, *seconds, usable=True):
    return Setting({"actor_micro_batch": size}, [{"step_seconds": str(s)} for s in seconds], usable)


LUCKY, STEADY, UNUSABLE = (
    setting(1, 10, 30, 30),
    setting(2, 20, 20, 20),
    setting(4, 5, usable=False),
)
GROUP = Group(None, None, [LUCKY, STEADY, UNUSABLE])


def test_a_pick_is_scored_on_a_run_that_did_not_choose_it():
    assert pick_by_other_seeds(GROUP, 0) == STEADY.tuned
    assert slowdown(GROUP, STEADY.tuned, 0) == 2


def test_an_unusable_pick_or_none_counts_as_the_slowest():
    assert slowdown(GROUP, UNUSABLE.tuned, 1) == slowdown(GROUP, None, 1) == 1.5
