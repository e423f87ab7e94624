import pytest

from trsolver.problems.evaluation_counter import BudgetExceededError, EvaluationCounter


@pytest.mark.parametrize(("second_elapsed", "expected"), [(1.0, False), (2.5, True)])
def test_processes_with_different_clocks_agree_on_max_time(second_elapsed, expected):
    submitted = []

    def all_reduce_max(value):
        submitted.append(value)
        return [max(submitted)]

    def is_budget_exceeded(elapsed, deadline):
        counter = EvaluationCounter(deadline=deadline, all_reduce_max=all_reduce_max)
        counter.elapsed = elapsed
        try:
            counter.add_sweeps(1)
        except BudgetExceededError:
            return True
        return False

    clocks = [(5.0, 6.0), (second_elapsed, 2.0)]
    for clock in clocks:  # so that the reduction has both processes' values
        is_budget_exceeded(*clock)
    assert [is_budget_exceeded(*clock) for clock in clocks] == [expected, expected]
