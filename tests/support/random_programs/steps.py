"""The things that a random kernel does. Each takes a draft and adds lines to it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from gemmsmith.core.targets import Target
from support.random_programs.draft import WIDE_TYPES, Draft, Tile
from support.tile_kernels import integers

_PRODUCT_TYPES = (
    *[("float16", "float32"), ("bfloat16", "float32")] * 2,
    ("float16", "float16"),
    ("tfloat32", "float32"),
    ("float32", "float32"),
    ("float64", "float64"),
    ("int8", "int32"),
    ("uint8", "int32"),
    ("float8_e4m3fn", "float32"),
    ("float8_e5m2", "float16"),
)


def generate(seed: int, target: Target) -> Draft:
    draft = Draft(seed, target)
    load(draft)
    _steps(draft, draft.pick((2, 3, 4, 5)))
    _store_results(draft, draft.tiles)
    return draft


def _steps(draft: Draft, count: int) -> None:
    plain = (load, copy, paste, compute, compute, compute, reduce, reduce, multiply, multiply, by_thread)
    plain += (scan, accumulate, across_lanes, add_vectors, patches, dot, take_rows)
    nested = (repeat, branch, roles, teams, hand_over) if draft.depth < 2 else ()
    for _ in range(count):
        draft.pick(plain + nested)(draft)


def _store_results(draft: Draft, tiles: Sequence[Tile]) -> None:
    for tile in tiles:
        if tile.is_read and draft.chance(0.7):
            continue
        shape = (1, *tile.shape)[-2:]
        origin = [draft.pick((0, 0, 0, 0, 8, -1, "three")) for _ in shape]
        if len(tile.shape) == 2 and draft.chance(0.15):
            out = draft.output(shape, draft.pick(WIDE_TYPES))
            draft.line(f"T.atomic_{draft.pick(('add', 'max', 'min'))}({out.box(origin, shape)}, {tile})")
        else:
            draft.line(f"T.copy({tile}, {draft.output(shape, _type_for(draft, tile)).box(origin, shape)})")


def _type_for(draft: Draft, tile: Tile) -> str:
    return tile.dtype if draft.chance(0.5) else draft.pick(WIDE_TYPES if tile.wide else draft.narrow_types)


def _read(draft: Draft, axes: Sequence[int] = (1, 2)) -> Tile:
    """Recent tiles are likelier, which makes chains."""
    tiles = [tile for tile in draft.tiles if len(tile.shape) in axes]
    tile = draft.pick(tiles + tiles[-1:] * 2)
    tile.is_read = True
    return tile


def _own(draft: Draft) -> Tile | None:
    """A tile to write again."""
    tiles = [tile for tile in draft.tiles if tile not in draft.borrowed and tile.dtype != "uint8"]
    if not tiles:
        return None
    tile = draft.pick(tiles)
    tile.is_read = False
    return tile


def _origin_in(draft: Draft, tile: Tile, shape: Sequence[int]) -> list[object]:
    rooms = [whole - part for whole, part in zip(tile.shape, shape, strict=True)]
    return [draft.pick((0, room, room // 2, f"{draft.pick(draft.counters)} % 2 * {room}")) for room in rooms]


def _part_of(draft: Draft, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(draft.pick((n, n, -(-n // 2), -(-n // 3))) for n in shape)


def _fetch(draft: Draft, tile: Tile) -> None:
    origin = [
        draft.pick((0, 0, 0, 16, -2, f"{draft.pick(draft.counters)} * {draft.pick((1, 8))}")) for _ in "ij"
    ]
    source = draft.input(tile.shape, tile.dtype if draft.chance(0.8) or tile.dtype == "uint8" else "float32")
    draft.line(f"T.copy({source.box(origin, tile.shape)}, {tile})")


def load(draft: Draft, scope: str | None = None) -> None:
    tile = draft.allocate(draft.shape(), draft.pick(draft.narrow_types), scope)
    _fetch(draft, tile)
    draft.tiles.append(tile)


def copy(draft: Draft) -> None:
    source = _read(draft)
    tile = draft.allocate(_part_of(draft, source.shape), _type_for(draft, source), wide=source.wide)
    draft.line(f"T.copy({source.box(_origin_in(draft, source, tile.shape), tile.shape)}, {tile})")
    draft.tiles.append(tile)


def paste(draft: Draft) -> None:
    source, tile = _read(draft), _own(draft)
    if tile is None:
        return load(draft)
    if tile is source or source.wide or len(source.shape) != len(tile.shape):
        shape = _part_of(draft, tile.shape)
        return draft.line(
            f"T.fill({tile.box(_origin_in(draft, tile, shape), shape)}, {draft.pick((0, -2, 'three'))})"
        )
    shape = _part_of(draft, list(map(min, source.shape, tile.shape)))
    boxes = (side.box(_origin_in(draft, side, shape), shape) for side in (source, tile))
    return draft.line(f"T.copy({', '.join(boxes)})")


def _element(draft: Draft, tile: Tile, loops: dict[str, int], *, in_place: bool = False) -> str:
    """Mostly the plain element or a broadcast; else transposed, shifted, reversed or strided."""
    names = list(loops)
    if in_place:
        return tile.at(*names)
    if len(tile.shape) == 1:
        names = [name for name in names if loops[name] == tile.shape[0]] or names
        names = [draft.pick(names)]
    elif draft.chance(0.15):
        names.reverse()
    indices = []
    for name, extent in zip(names * 2, tile.shape, strict=False):
        odd = (
            f"{extent - 1} - {name} % {extent}",
            f"({name} + 5) % {extent}",
            f"2 * {name} % {extent}",
            extent // 2,
        )
        plain = name if loops[name] <= extent else f"{name} % {extent}"
        indices.append(plain if draft.chance(0.85) else draft.pick(odd))
    return tile.at(*indices)


def _compute_into(draft: Draft, tile: Tile, first: Tile, *, is_new: bool) -> None:
    loops = dict(zip("ij", tile.shape, strict=False))
    sources = [first, *(_read(draft) for _ in range(draft.pick((0, 1, 1, 2))))]
    if draft.chance(0.15):
        sources.append(draft.input((1, *tile.shape)[-2:], draft.pick(draft.narrow_types)))
    terms = [f"T.cast({_element(draft, s, loops, in_place=s is tile)}, 'int32')" for s in sources]
    value = terms[0]
    for term in terms[1:]:
        value = draft.pick(
            ("{} + {}", "{} - 2 * {}", "T.max({}, {})", "T.if_then_else(i % 3 == 0, {}, {})")
        ).format(value, term)
    value = (
        f"({value} + {draft.pick((0, *loops, *draft.counters))}) % 5 - {0 if tile.dtype == 'uint8' else 2}"
    )
    with draft.under(f"for {', '.join(loops)} in T.Parallel({', '.join(map(str, tile.shape))}):"):
        if draft.chance(0.8):
            return draft.line(f"{tile.at(*loops)} = {value}")
        with draft.under(f"if {draft.pick(list(loops))} % 4 < {draft.pick((1, 'three'))}:"):
            draft.line(f"{tile.at(*loops)} = {value}")
        if is_new:
            with draft.under("else:"):
                draft.line(f"{tile.at(*loops)} = 1")
    return None


def compute(draft: Draft) -> None:
    source = _read(draft)
    if draft.chance(0.3) and (tile := _own(draft)) is not None:
        _compute_into(draft, tile, source, is_new=False)
        tile.is_read = False
        return
    shape = draft.pick((source.shape,) * 4 + (source.shape[::-1], draft.shape()))
    tile = draft.allocate(shape, draft.pick(draft.narrow_types))
    _compute_into(draft, tile, source, is_new=True)
    draft.tiles.append(tile)


def by_thread(draft: Draft) -> None:
    """Threads write single elements of a shared tile."""
    tile = _own(draft)
    if tile is None or tile.scope != "shared" or draft.team != "0":
        return compute(draft)
    count, first = min(len(draft.role), tile.shape[-1]), draft.role.start
    with draft.under(f"if thread < {first + count}:", f"for one in range({first}, {first + count}):"):
        store = tile.at(*[0] * (len(tile.shape) - 1), f"{first + count - 1} - ONE") + " = ONE % 3"
        return draft.line(store.replace("ONE", "thread"), store.replace("ONE", "one"))


def reduce(draft: Draft) -> None:
    source, axis, clear = _read(draft, [2]), draft.pick((0, 1, 1)), draft.chance(0.7)
    shape = _part_of(draft, source.shape) if draft.chance(0.2) else source.shape
    tile = draft.allocate((shape[1 - axis],), draft.pick(WIDE_TYPES), wide=True)
    if not clear:
        draft.line(f"T.fill({tile}, 1)")
    part = source.box(_origin_in(draft, source, shape), shape)
    draft.line(
        f"T.reduce_{draft.pick(('sum', 'sum', 'max', 'min', 'absmax'))}({part}, {tile}, {axis}, {clear})"
    )
    draft.tiles.append(tile)


def scan(draft: Draft) -> None:
    source = _read(draft)
    shape = _part_of(draft, source.shape) if draft.chance(0.3) else source.shape
    tile = draft.allocate(shape, draft.pick(WIDE_TYPES), wide=True)
    part = source.box(_origin_in(draft, source, shape), shape)
    if draft.chance(0.3):
        draft.line(f"T.copy({part}, {tile})")
        part = str(tile)
    name = "cummax" if source.wide or draft.chance(0.3) else "cumsum"
    draft.line(f"T.{name}({part}, {tile}, {draft.random.randrange(len(shape))}, {draft.chance(0.4)})")
    draft.tiles.append(tile)


def accumulate(draft: Draft) -> None:
    """A reducer, which one or two loops update."""
    source, kept, dtype = _read(draft, [2]), draft.pick((0, 0, 1)), draft.pick(WIDE_TYPES)
    fold, shape = draft.pick(("sum", "sum", "max", "min")), (source.shape[kept],)
    reducer = draft.declare("reducer", f"T.alloc_reducer({shape}, {dtype!r}, {fold!r})")
    draft.line(f"T.reducer_init({reducer}, 1)", f"{reducer}.fill(1)")
    for _ in range(draft.pick((1, 2))):
        with draft.under(f"for i, j in T.Parallel(*{source.shape}):"):
            term = f"T.cast({_element(draft, source, dict(zip('ij', source.shape, strict=True)))}, {dtype!r})"
            place = f"{reducer}[{'ij'[kept]}]"
            plainly = f"{place} += {term}" if fold == "sum" else f"{place} = T.{fold}({place}, {term})"
            with draft.under(f"if {draft.pick(('True', 'True', '(i + j) % 4 < three'))}:"):
                draft.line(draft.pick((plainly, f"T.reducer_update({place}, {term})")), plainly)
    tile = draft.allocate(shape, dtype, wide=True)
    draft.line(f"T.finalize_reducer({reducer}, {tile})", f"T.copy({reducer}, {tile})")
    draft.tiles.append(tile)


def across_lanes(draft: Draft) -> None:
    if len(draft.role) % 32 or draft.team != "0":
        return scan(draft)
    tile = draft.allocate((len(draft.role) // 32, 32), "int32", "shared", wide=True)
    source, distance, width = _read(draft), draft.pick((1, 5, *draft.counters)), draft.pick((8, 32))
    held = draft.allocate(source.shape, draft.pick(WIDE_TYPES), "shared")
    draft.line(f"T.copy({source}, {held})")
    value = held.at(*(f"ONE * {axis + 3} % {extent}" for axis, extent in enumerate(held.shape)))
    form = draft.pick(
        (
            *(f"T.shfl_{kind}(VALUE, {distance}, width={width})" for kind in ("sync", "xor", "up", "down")),
            *(f"T.warp_reduce_{fold}(VALUE)" for fold in ("sum", "max", "min")),
            *(f"T.{vote}_sync(VALUE > 1)" for vote in ("any", "all")),
            "T.ballot_sync(VALUE > 0) % 251",
        )
    )
    draft.line(f"rank = thread - {draft.role.start}", f"rank = np.arange({len(draft.role)}).reshape(-1, 32)")
    result = form.replace("VALUE", value.replace("ONE", "rank"))
    draft.line(f"{tile.at('rank // 32', 'rank % 32')} = {result}")
    return draft.tiles.append(tile)


def add_vectors(draft: Draft) -> None:
    """Rows of a tile are added to half as many rows, some of them past an edge."""
    source, width = _read(draft, [2]), draft.pick((2, 4))
    if source.shape[1] < width:
        return load(draft)
    out, start = draft.output(source.shape, "float32"), draft.pick((0, 0, 1, -4, "three"))
    with draft.under(f"for i, j in T.Parallel({source.shape[0]}, {source.shape[1] // width}):"):
        to, at = f"j * {width} + {start}", f"j * {width}"
        return draft.line(
            f"T.atomic_addx{width}({out.at('i // 2', to)}, {source.at('i', at)})",
            f"{out.at('i // 2', f'{to} : {to} + {width}')} += {source.at('i', f'{at} : {at} + {width}')}",
        )


def patches(draft: Draft) -> None:
    tile = draft.allocate(draft.shape(), draft.pick(draft.narrow_types))
    shape = 2, draft.pick((5, 8)), draft.pick((5, 7)), draft.pick((1, 3, 8, 16))
    images = integers((math.prod(shape[:3]), shape[3]), tile.dtype, draft.random.randrange(1 << 30))
    name = draft.tensor("images", images, tile.dtype, dynamic=False)
    place = [draft.pick((0, 0, 1, *draft.counters)) for _ in "ij"]
    window = draft.pick((1, 2, 3)), draft.pick((1, 2)), draft.pick((1, 2)), draft.pick((0, 1, 2))
    draft.line(f"T.im2col(T.reshape({name}, {shape}), {tile}, {', '.join(map(str, (*place, *window)))})")
    draft.tiles.append(tile)


def dot(draft: Draft) -> None:
    rows = draft.shape()[0]
    a, b = (draft.allocate((rows, 8), "int8") for _ in "ab")
    tile, start = draft.allocate((rows,), "int32", wide=True), draft.pick((0, 4, 1))
    _fetch(draft, a)
    _fetch(draft, b)
    draft.line(f"T.fill({tile}, 1)")
    with draft.under(f"for i in T.Parallel({rows}):"):
        draft.line(
            f"T.dp4a({a.at('i', start)}, {b.at('i', 4)}, {tile.at('i')})",
            f"{tile.at('i')} += {a.at('i', f'{start} : {start + 4}')} @ {b.at('i', '4:')}",
        )
        draft.line(f"T.device_assert(abs({tile.at('i')}) <= 65)")
    draft.tiles.append(tile)


def take_rows(draft: Draft) -> None:
    """A guard shortens a loop over a whole tile."""
    source = _read(draft, [2])
    rows, columns = _part_of(draft, source.shape)[0], source.shape[1]
    tile = draft.allocate((rows, columns), source.dtype, wide=source.wide)
    with draft.under(f"for i, j in T.Parallel(*{source.shape}):"), draft.under(f"if i < {rows}:"):
        draft.line(f"{tile.at('i', 'j')} = {source.at(f'i + {source.shape[0] - rows}', 'j')}")
    draft.tiles.append(tile)


def multiply(draft: Draft) -> None:
    dtype, total = draft.pick(_PRODUCT_TYPES)
    m, n, k = (
        draft.pick((16, 20, 32, 64, 64, 64)),
        draft.pick((8, 12, 16, 24, 32, 64)),
        draft.pick((8, 16, 24, 32, 32, 64)),
    )
    flips, earlier = (draft.chance(0.25), draft.chance(0.5)), _read(draft, [2])
    if is_chained := draft.chance(0.35):
        m, k = earlier.shape[:: -1 if flips[0] else 1]
    earlier.is_read = False
    in_tmem = draft.target.tensor_core == "tcgen05" and len(draft.role) % 128 == 0 and draft.team == "0"
    if in_tmem := in_tmem and not is_chained and dtype not in ("float32", "float64") and draft.chance(0.8):
        m, n, k = draft.pick((64, 128)), draft.pick((16, 32, 48)), 32
    scopes = ("shared",) * 3 + ("fragment",)
    a = draft.allocate(
        (k, m) if flips[0] else (m, k), dtype, draft.pick(scopes + scopes[-1:] * 4 * is_chained)
    )
    b = draft.allocate((n, k) if flips[1] else (k, n), dtype, draft.pick(scopes * 2 + scopes[:1] * 4))
    c = draft.allocate(
        (m, n), total, "tmem" if in_tmem else draft.pick(("fragment",) * 7 + ("shared",)), wide=True
    )
    if is_chained:
        _compute_into(draft, a, earlier, is_new=True)
    step, trips = draft.name("k"), draft.pick((0, 1, 2, 3, 5, "three", "three - 3"))
    clears = trips not in (0, "three - 3") and draft.chance(0.4)
    if not clears:
        draft.line(f"T.fill({c}, 1)")
    with draft.under(f"for {step} in T.Pipelined({trips}, num_stages={draft.pick((0, 1, 2, 2, 3, 4))}):"):
        for operand, along in ((a, not flips[0]), (b, flips[1]))[is_chained:]:
            whole = draft.input(
                [n * (5 if axis == along else 1) for axis, n in enumerate(operand.shape)], dtype
            )
            origin = [f"{step} * {k}" if axis == along else 0 for axis in (0, 1)]
            draft.line(f"T.copy({whole.box(origin, operand.shape)}, {operand})")
        draft.line(
            f"T.gemm({a}, {b}, {c}, *{flips}, {draft.pick((0, 0, 1, 2))}, "
            f"{f'{step} == 0' if clears else False})"
        )
    if in_tmem:
        c, sums = draft.allocate((m, n), total, wide=True), c
        draft.line(f"T.copy({sums}, {c})")
    draft.tiles.append(c)


@contextlib.contextmanager
def _scope(draft: Draft, header: str, reference: str | None = None, **state: object) -> Iterator[None]:
    """A body with steps of its own, whose tiles are stored and forgotten when it ends."""
    state = {"tiles": list(draft.tiles), **state}
    before = {name: getattr(draft, name) for name in state}
    vars(draft).update(state)
    with draft.under(header, reference):
        yield
        _steps(draft, draft.pick((1, 2, 3)))
        _store_results(draft, draft.tiles[len(before["tiles"]) :])
    vars(draft).update(before)


def repeat(draft: Draft) -> None:
    counter = draft.name("step")
    loop = draft.pick(("serial(2)", "serial(three)", "unroll(2)", "Pipelined(three, num_stages=2)"))
    with _scope(draft, f"for {counter} in T.{loop}:", counters=[*draft.counters, counter, counter]):
        if "Pipelined" in loop:
            load(draft, "shared")


def branch(draft: Draft) -> None:
    with _scope(draft, f"if {draft.pick(draft.counters)} {draft.pick(('!= 0', '!= 1', '< three'))}:"):
        pass


def _role(draft: Draft, threads: range) -> contextlib.AbstractContextManager[None]:
    header = f"if thread >= {threads.start} and thread < {threads.stop}:"
    return _scope(draft, header, role=threads, borrowed=list(draft.tiles))


def _halves(draft: Draft) -> tuple[range, range] | None:
    if len(draft.role) % 32 or len(draft.role) == 32 or draft.team != "0":
        return None
    cut = draft.pick([at for at in (32, 64, 128, 128, 128) if at < len(draft.role)])
    return draft.role[:cut], draft.role[cut:]


def roles(draft: Draft) -> None:
    if (halves := _halves(draft)) is None:
        return compute(draft)
    for threads in halves:
        with _role(draft, threads):
            pass
    return None


def hand_over(draft: Draft) -> None:
    """One role loads a tile and signals another, which works on it."""
    if draft.depth or (halves := _halves(draft)) is None:
        return multiply(draft)
    sender, receiver = halves[:: draft.pick((1, -1))]
    ready = draft.declare("ready", f"T.alloc_barrier({len(sender)})")
    tile = draft.allocate(draft.shape(), draft.pick(draft.narrow_types), "shared")
    with draft.under(f"if thread >= {sender.start} and thread < {sender.stop}:"):
        _fetch(draft, tile)
        draft.line(f"T.mbarrier_arrive({ready})")
    others, draft.tiles = draft.tiles, [tile]
    with _role(draft, receiver):
        draft.line(f"T.mbarrier_wait_parity({ready}, 0)")
    draft.tiles = others
    return None


def teams(draft: Draft) -> None:
    size = math.gcd(draft.threads, draft.pick((8, 32, 64, 128)))
    if len(draft.role) < draft.threads or size == draft.threads or size < max(8, draft.threads / 8):
        return reduce(draft)
    team = draft.name("team")
    header, reference = f"with T.teams({size}) as {team}:", f"for {team} in range({draft.threads // size}):"
    state = {"role": range(size), "team": team, "borrowed": list(draft.tiles)}
    with _scope(draft, header, reference, counters=[*draft.counters, f"({team} % 4)"], **state):
        return None
