"""Segment retention, relinearization intervals and step-size control."""

from cofit.common.prediction_error.schedule import SEGMENT_ROWS, PassController, RelinearizationSchedule


def create_schedule(row_counts):
    """Return a schedule with one batch per entry of `row_counts`. States and batches are the entry's index."""
    schedule = RelinearizationSchedule()
    for index, row_count in enumerate(row_counts):
        if schedule.is_segment_full():
            schedule.start_segment(index)
        schedule.add_batch(index, row_count)
    return schedule


def list_segments(schedule):
    return [(segment.initial_state, segment.batches) for segment in schedule.segments]


def test_interval_grows_up_to_half_a_segment():
    schedule, due_row_counts = create_schedule([0]), []
    for _ in range(2400):
        schedule.add_batch(None, 1)
        if schedule.is_due:
            due_row_counts.append(schedule.row_count)
            schedule.schedule_next()
    assert due_row_counts == [16, 24, 36, 54, 81, 121, 181, 271, 406, 609, 913, 1369, 1881, 2393]


def test_only_last_two_segments_are_retained():
    schedule = create_schedule([SEGMENT_ROWS, SEGMENT_ROWS - 1, 1, 5])
    assert list_segments(schedule) == [(1, [1, 2]), (3, [3])]
    assert not schedule.has_all_rows


def test_small_distance_is_stale_only_while_all_rows_are_retained():
    assert create_schedule([SEGMENT_ROWS] * 2).is_stale(distance=0, term_count=4)
    schedule = create_schedule([SEGMENT_ROWS] * 3)
    assert not schedule.is_stale(distance=3, term_count=4)
    assert schedule.is_stale(distance=5, term_count=4)


def test_merge_retains_rows_only_below_two_full_segments():
    partial, full = create_schedule([SEGMENT_ROWS, 5]), create_schedule([SEGMENT_ROWS] * 2)
    partial.merge_segments("current")
    full.merge_segments("current")
    assert list_segments(partial) == [(0, [0, 1])]
    assert list_segments(full) == [("current", [])]


def test_step_size_halves_when_steps_grow_and_recovers_when_they_shrink():
    passes, step_sizes = PassController(max_passes=4, tolerance=1e-8, is_robust=False), []
    for distance in (10, 20, 30, 5):
        assert not passes.is_exhausted
        passes.record_pass(distance)
        step_sizes.append(passes.step_size)
    assert step_sizes == [1, 0.5, 0.25, 0.3125]
    assert passes.is_exhausted


def test_short_step_that_stops_shrinking_has_converged():
    passes = PassController(max_passes=4, tolerance=1e-8, is_robust=False)
    passes.record_pass(0.01)
    assert passes.has_converged(0.009) and passes.has_converged(1e-9)
    assert not passes.has_converged(0.001)
