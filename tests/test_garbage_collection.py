import gc

from hexp.garbage_collection import pause_garbage_collection


def allocate_while_paused():
    with pause_garbage_collection():
        assert not gc.isenabled()
        return [[] for _ in range(200_000)]


def test_many_new_objects_move_to_the_oldest_generation_and_stay_collectable():
    objects = allocate_while_paused()
    assert gc.isenabled() and gc.get_freeze_count() == 0
    assert any(tracked is objects for tracked in gc.get_objects(generation=2))


def test_objects_that_the_program_has_frozen_stay_frozen():
    gc.freeze()
    try:
        allocate_while_paused()
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
