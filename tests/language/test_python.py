"""Python's statements mean the same on run-time values as on numbers.

Each case is a macro. Called outside a kernel it is plain Python, which gives the expected values.
"""

import collections
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, each_thread, run

pytestmark = pytest.mark.targets("sm_90a")
CASES = []


def case(function):
    CASES.append(T.macro(function))
    return CASES[-1]


def variable(like, start=0):
    return T.alloc_var("int32", start) if isinstance(like, T.Value) else start


@case
def branches(x, y):
    result = variable(x)
    if x < 0:
        result = 1
    elif x == y or not y:
        result = 2
    else:
        result = 3
        if -2 < y <= x < 6:
            result += 10
    return result


@case
def other_arm_sees_the_earlier_value(x, y):
    result, step = variable(x), 5
    if x > y:
        step = 7
        result = step
    else:
        result = step + y
    return result


@case
def and_or_give_an_operand(x, y):
    return (x and y) * 100 + (x or 7) + (x > 0 and y > 0) + (x in (1, 4)) + 2 * (y not in [0, -1])


@case
def membership(x, y):
    return (x in range(-1, 1 << 30)) + 2 * (y in range(5, -4, -3)) + 4 * (1 in (x, y)) + 8 * (x in range(0))


@case
def an_update_may_read_its_own_variable(x, y):
    result = variable(x, x)
    for _ in range(3):
        result += result * 2 + y
    if x > y:
        result -= result % 4
    return result


@case
def targets_are_assigned_one_after_another(x, y):
    place, slots = variable(x), T.alloc_local(4, "int32") if isinstance(x, T.Value) else [0] * 4
    for i in range(4):
        slots[i] = 0
    if x > y:
        place = slots[place] = x % 4
    else:
        (place, *rest), slots[place] = (y % 4, 1, 2), x
        slots[0] += sum(rest)
    return place + sum(slots[i] * 10 ** (i + 1) for i in (0, 1, 2, 3))


@case
def an_assignment_expression_gives_the_value_of_that_moment(x, y):
    held = variable(x)
    return (held := x) - 10 * (held := y) + 100 * held


@case
def conditional_expressions(x, y):
    low, high = (x, y) if x < y else (y, x)
    return (high - low if low else -1) + min(x, y, 2) * max([x, y]) + abs(x)


@case
def division_rounds_down(x, y):
    quotient, remainder = divmod(x, 3)
    return (
        quotient * 1000 + remainder * 100 + (x // y + x % y if y else 0) + (x >> 1) + (~y & 5 | 8 ^ x) + x**2
    )


@case
def counted_loops(x, y):
    total = variable(x)
    for i in range(x):
        for j in range(y, i, 2):
            total += i * j + 1
    for i in range(x, y, -3):
        total -= i
    return total


@case
def a_bound_is_read_once(x, y):
    count = variable(x, x)
    for _ in range(count):
        count += 2
    return count


@case
def break_and_continue(x, y):
    total = variable(x)
    for i in range(10):
        if i == y:
            continue
        if i > x:
            break
        total += i
    return total


@case
def while_loops(x, y):
    n, steps = variable(x, abs(x) + 1), variable(x)
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    while True:
        steps += 100
        if steps > 100 * y:
            break
    return steps


@case
def jumps_with_known_conditions(x, y):
    total = variable(x)
    for i in range(x):
        total += i + 1
        if CASES:
            break
        total += 1000
    for weight in (1, 2, 3, 4):
        if weight == 2:
            continue
        if weight == 4:
            break
        total += weight * y
    else:
        total += 1000
    return total


@case
def python_runs_loops_that_it_can(x, y):
    width, total = 8, x
    while width > 1:
        total = total * 2 + y
        width //= 2
    for place, term in enumerate([x * n for n in range(3)]):
        total += place * term
    return total


@case
def a_read_keeps_its_value(x, y):
    a, b = variable(x, x), variable(x, y)
    before, held = a, [a + 1, b]
    a, b = b, a + b
    a *= 3
    return before + 10 * held[0] + 100 * held[1] + 1000 * a + 10000 * b


@T.macro
def doubled(value):
    value *= 2
    return value


@case
def arguments_are_values(x, y):
    a = variable(x, x)
    return doubled(a) + 100 * a


@case
def nested_functions(x, y):
    total = variable(x)

    def add(amount):
        nonlocal total
        if amount > 0:
            total += amount
        return amount

    add(x)
    chosen = y > 2 and add(y + 1) > 0
    return total * 2 + chosen + (lambda n: (half := n // 2) + half)(x)


@case
def assignment_expressions(x, y):
    left, total, weight = variable(x, x), variable(x), 1
    while (rest := left - 2) > y:
        total += rest
        left = rest
    if CASES and (weight := 3):
        total *= weight
    return total


class Counter:
    def __init__(self, like):
        self.value, self.__period = variable(like), 3

    @T.macro
    def advance(self):
        self.value += 1
        if self.value == self.__period:
            self.value = 0

    def is_counting(self):
        return True


class Ring(Counter):
    def __init__(self, like):
        super().__init__(like)
        self.laps = {"count": variable(like)}

    @T.macro
    def advance(self):
        super().advance()
        if self.value == 0 and super().is_counting():
            self.laps["count"] += 1


@case
def attributes_and_items_hold_variables(x, y):
    ring = Ring(x)
    for _ in range(x + y):
        ring.advance()
    return 10 * ring.laps["count"] + ring.value


@case
def an_object_may_be_older_than_the_branch_that_first_meets_it(x, y):
    result, hidden = variable(x), [SimpleNamespace(size=x + y)]
    if x > 0:
        result += hidden[0].size
    if y > 0:
        result += 10 * hidden[0].size
    return result


def tally(like):
    """Not a macro, so tracing first meets the object where one of these methods is called."""

    class Tally:
        def __init__(self):
            self.total = variable(like)

        @T.macro
        def add(self, amount):
            self.total += amount

    made = Tally()
    return made.add, lambda: made.total


@case
def a_variable_first_met_in_one_arm_is_one_in_the_other(x, y):
    add, total = tally(x)
    if x < y:
        add(100)
    else:
        for i in range(3):
            add(x + i)
    return total()


class Tile(NamedTuple):
    row: T.Scalar
    column: T.Scalar


@dataclass(frozen=True)
class Schedule:
    count: T.Scalar

    @T.macro
    def tiles(self, first):
        index = variable(first, first)
        while index < self.count:
            if index != 2:
                yield Tile(index // 2, index % 2)
            index += 1

    @T.macro
    def steps(self):
        for step in range(self.count):  # noqa: UP028
            yield step


@case
def generators(x, y):
    total = variable(x)
    for tile in Schedule(x).tiles(y):
        total += 10 * tile.row + tile.column
    for step in Schedule(x).steps():
        if step == 1:
            continue
        if step > y:
            break
        total += 1000
    return total


@case
def match_is_python(x, y):
    match Tile("sum", 2):
        case Tile("sum", factor):
            return factor * (x + y)
        case _:
            return 0


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_a_kernel_computes_what_python_does(machine, body):
    x, y = (np.ravel(axis).astype(np.int32) for axis in np.mgrid[-3:9, -2:6])
    expected = [body(int(a), int(b)) for a, b in zip(x, y, strict=True)]
    assert_equal(each_thread(machine, body, "int32", x, y), expected)


def test_a_reference_parameter_changes_the_callers_variable_or_element(machine):
    @T.macro
    def bump(target: T.Ref, amount):
        target += amount

    @T.prim_func
    def kernel(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            count = T.alloc_var("int32", thread)
            bump(count, 5)
            out[thread] = count
            bump(out[thread], 100)

    assert_equal(run(machine, kernel), np.arange(32) + 105)


def test_plain_helpers_use_loops_and_variables(machine):
    def triangle(n):
        total = T.alloc_var("int32")
        loop = T.serial(n)
        for i in loop:
            total += i
        for i in loop:
            total[0] = total[0] + i
        return total

    n = np.arange(8, dtype=np.int32)
    assert_equal(each_thread(machine, triangle, "int32", n), n * (n - 1))


def test_the_side_that_is_not_chosen_reads_nothing(machine):
    @T.prim_func
    def kernel(x: T.Tensor(16, "int32"), out: T.Tensor((32, 3), "int32")):
        with T.Kernel(1, threads=32):
            staged = T.alloc_shared(16, "int32")
            T.copy(x, staged)
            t = T.get_thread_binding()
            out[t, 0] = staged[t * 4096 % 65537] if t == 0 else -1
            out[t, 1] = T.if_then_else(t < 16, staged[t], T.if_then_else(t < 24, -staged[t - 16], -1))
            out[t, 2] = t < 16 and staged[t] > 8

    x, t = np.arange(1, 17, dtype=np.int32), np.arange(32)
    expected = [np.where(t == 0, 1, -1), [*x, *-x[:8], *[-1] * 8], (t < 16) & (t >= 8)]
    assert_equal(run(machine, kernel, x), np.transpose(expected))


def test_in_compares_the_values_in_sets_dictionaries_and_tuples():
    @T.prim_func
    def kernel(out: T.Tensor((4, 32), T.bool)):
        with T.Kernel(1, threads=32):
            x = T.get_thread_binding()
            kept = {x - n for n in (0, 9)}
            out[0, x] = 3 in {x, x - 9} and 3 in kept
            out[1, x] = 3 in {x: "own", x - 9: "lower"}
            out[2, x] = (x % 8, x // 8) in {(3, 0), (4, 1), (5,)}
            out[3, x] = (x % 8, x // 8) not in [(3, 0), (4, 1)]

    with gs.simulate("sm_80"):
        found = gs.compile(kernel, 0)()
    assert [np.flatnonzero(row).tolist() for row in (*found[:3], ~found[3])] == [[3, 12]] * 4


@pytest.mark.parametrize("spelling", range(4))
@pytest.mark.parametrize(
    "use", [len, list, {1, 2}.issuperset, lambda s: s <= {1, 2}, lambda s: s != {0}, lambda s: {1} & s]
)
def test_a_set_of_run_time_values_takes_nothing_but_in(spelling, use):
    def kernel(out: T.Tensor((32,), T.int32)):
        with T.Kernel(1, threads=32):
            x = T.get_thread_binding()
            pair = x, 0
            assert use({1, 2}) is not None and set() == frozenset([])
            use(({x % 2, 0}, {x % n for n in (2, 3)}, set(pair), frozenset(pair))[spelling])

    with pytest.raises(gs.CompileError, match="a set holds values"):
        T.prim_func(kernel)


@pytest.mark.parametrize("case", range(16))
def test_sets_and_dictionaries_never_compare_run_time_values_by_identity(case):
    def plain_helper(items, item):
        items.add(item)

    def kernel(out: T.Tensor((32,), T.int32)):
        with T.Kernel(1, threads=32):
            x = T.get_thread_binding()
            added, updated, helped, table, one = {0}, set(), set(), {0: 5}, {x: 1}
            added.add(x % 2)
            updated.update([(x, 0), (1, 0)])
            plain_helper(helped, x)
            table[x] = 6
            uses = [
                *(lambda: len(added), lambda: sum(added), lambda: len(updated), lambda: helped == {1}),
                *(lambda: table[0], lambda: len(table), lambda: sum(table.values()), lambda: table[x]),
                *(lambda: one.get(3, 0), lambda: one.pop(x % 2, 0), lambda: one.setdefault(x // 2, 0)),
                *(lambda: len({x: 1, 0: 2}), lambda: len({x % n: n for n in (2, 3)})),
                *(lambda: {1}.discard(x), lambda: {1}.isdisjoint([x]), lambda: {1}.union([x])),
            ]
            uses[case]()

    with pytest.raises(gs.CompileError, match=r"a (set|dictionary) .* known only when the kernel runs"):
        T.prim_func(kernel)


def test_what_identity_cannot_get_wrong_is_not_refused():
    @T.prim_func
    def kernel(out: T.Tensor((2, 32), T.int32)):
        with T.Kernel(1, threads=32):
            x = T.get_thread_binding()
            seen, table, tagged = set(), {x: 2, "name": 3}, {(x, 0): 4, (x, 1): 5}
            seen.add(x)
            seen.update([x - 9])
            out[0, x] = 3 in seen
            out[1, x] = table[x] * table.get("name") * tagged[x, 1] + len({1, 2}.union(iter([3])))

    with gs.simulate("sm_80"):
        found = gs.compile(kernel, 0)()
    assert np.flatnonzero(found[0]).tolist() == [3, 12] and (found[1] == 33).all()


@pytest.mark.parametrize("has_get", [False, True])
def test_a_table_of_numbers_is_not_asked_for_a_run_time_key(has_get):
    def kernel(out: T.Tensor((32,), T.int32)):
        with T.Kernel(1, threads=32):
            x, table = T.get_thread_binding(), collections.Counter({1: 5})
            out[x] = table.get(x, 0) if has_get else table[x]

    with pytest.raises(gs.CompileError, match="a dictionary is asked for a key"):
        T.prim_func(kernel)
