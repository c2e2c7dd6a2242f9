"""Which candidates the search gives up after a refusal."""

import itertools

from autoshard import CouplingError, ShardingError
from autoshard.cost.memory import Memory
from autoshard.search.choice import Choice
from autoshard.search.sketch import Sketch
from autoshard.search.trials import Trial, Trials


def staged(stages, chunks=1):
    shape = ("pp", stages), ("dp", 64 // stages)
    return Choice(shape, rows=("dp",), pipeline=("pp",), microbatches=64, chunks=chunks)


def split(role, size, **options):
    return Choice((("x", size), ("dp", 64 // size)), rows=("dp",), **{role: ("x",)}, **options)


def attempted(choices, check):
    """The candidates that are tried, if their sketches rank them in the order given."""
    seen = []

    def attempt(choice):
        seen.append(choice)
        check(choice)
        return Trial(choice, 100.0, Memory(parameters=1))

    sketches = {choice: Sketch(1.0 + rank, 1.0) for rank, choice in enumerate(choices)}
    Trials(sketches, attempt, limit=10).seek_fastest(1)
    return seen


def test_one_check_is_one_cause_however_it_is_worded():
    numbers = itertools.count()

    def check(choice):
        if choice.pipeline:
            raise ShardingError(f"Refusal {next(numbers)}")

    choices = [staged(2), staged(4), staged(8), staged(16), split("tensor", 2)]
    assert attempted(choices, check) == [*choices[:2], choices[-1]]


def test_two_checks_are_two_causes_though_worded_alike():
    def check(choice):
        if choice.pipeline:
            raise ShardingError("No")
        if choice.context:
            raise ShardingError("No")

    choices = [staged(2), split("context", 2), split("tensor", 2)]
    assert attempted(choices, check) == choices


def test_too_many_chunks_do_not_rule_out_fewer():
    def check(choice):
        if choice.devices(choice.pipeline) * choice.chunks > 4:
            raise ShardingError("Too few layers")

    choices = [staged(8), staged(4, chunks=2), staged(16), staged(4)]
    assert attempted(choices, check) == [*choices[:2], choices[-1]]


def test_a_coupling_rules_out_all_micro_batches_at_once():
    def check(choice):
        if choice.microbatches > 1:
            raise CouplingError("Examples interact")

    choices = [staged(8), staged(2), split("tensor", 2, microbatches=2), split("tensor", 2)]
    assert attempted(choices, check) == [choices[0], choices[-1]]
