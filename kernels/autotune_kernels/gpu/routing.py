"""Device code that reads a router's choices: which expert a slot names, and the sort of slots by expert.

A slot is one token's choice of one expert, so slot `s` belongs to token `s // top_k`. Sorting gives each slot
whose expert is here a row. One expert's rows are together, in the order of their slots.

There are two sorts, which give the same result. For few slots, each expert has a program that reads them all,
so one launch is enough. For many there is a counting sort: one launch counts each expert's slots in every
chunk of slots, and in the next each chunk has a program that gives its slots their rows.
"""

import triton
import triton.language as tl

from autotune_kernels.internals import compute_cache_keys

# A tile is up to BLOCK_M rows of one expert. The table of tiles gives each TILE_FIELDS integers: its expert,
# its first row, and the end of its expert's rows. The last is unused, and aligns them.
TILE_FIELDS = tl.constexpr(4)


@triton.jit
def expert_of(routing: tl.tuple, slot: tl.tensor, mask: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Each slot's expert, or -1 if that is not here. `routing` is the ids, then any map and its length."""
    expert = tl.load(routing[0] + slot, mask, -1)
    if len(routing) > 1:
        _, map_ptr, map_length = routing
        expert = tl.load(map_ptr + expert, (expert >= 0) & (expert < map_length), -1)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)


@triton.jit
def sort_one_expert(
    expert: tl.tensor,
    routing: tl.tuple,
    slots: tl.tensor,
    token_ptr: tl.tensor,
    row_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores the token of each of this expert's rows, and the row of each of its slots.

    It counts the slots of the experts before it itself, so it waits for no other program.
    """
    before = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        named = expert_of(routing, slot, slot < slots, EXPERTS)
        before += ((named >= 0) & (named < expert)).to(tl.int32)
    next_row = tl.sum(before)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        mine = expert_of(routing, slot, slot < slots, EXPERTS) == expert
        row = next_row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(token_ptr + row, slot // TOP_K, mine)
        tl.store(row_ptr + slot, row, mine)
        next_row += tl.sum(mine.to(tl.int32))


@triton.jit
def histogram_of(expert: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(expert, 0), BINS, mask=expert >= 0)


@triton.jit
def count_slots(
    routing: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    row_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """How many of slots `first..end` each expert has. Stores -1 as the row of any that is not here."""
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        named = expert_of(routing, slot, slot < end, EXPERTS)
        tl.store(row_ptr + slot, -1, (slot < end) & (named < 0))
        counts += histogram_of(named, BINS)
    return counts


@triton.jit
def sum_counts(
    count_ptr: tl.tensor, chunks: tl.tensor, chunk: tl.tensor, BINS: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """Each expert's slots in all of `counts[chunks, BINS]`, and in the chunks before `chunk`."""
    # A thread has up to eight loads of 16 bytes in flight, and the threads' sums are added only at the end.
    ROWS: tl.constexpr = max(4 * THREADS // BINS, 1)
    STEP: tl.constexpr = max(32 * THREADS // BINS, 1)
    total = tl.zeros((ROWS, BINS), tl.int32)
    before = total
    for start in range(0, chunks, STEP):
        for offset in tl.static_range(0, STEP, ROWS):
            other = start + offset + tl.arange(0, ROWS)[:, None]
            counts = tl.load(count_ptr + other * BINS + tl.arange(0, BINS)[None, :], other < chunks, 0)
            total += counts
            before += tl.where(other < chunk, counts, 0)
    return tl.sum(total, 0), tl.sum(before, 0)


@triton.jit
def sort_one_chunk(
    routing: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    next_row: tl.tensor,
    token_ptr: tl.tensor,
    row_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `sort_one_expert`, for slots `first..end`. `next_row` has each expert's first row among them."""
    index = tl.arange(0, BLOCK)
    for start in range(first, end, BLOCK):
        slot = start + index
        named = expert_of(routing, slot, slot < end, EXPERTS)
        # Whether slot i has slot j's expert and i < j, as one comparison: two would spill registers. The XOR
        # clears the bits above i only if the experts are equal.
        key = (named + 1) * BLOCK
        is_ahead = ((key + index)[:, None] ^ key[None, :]) < index[None, :]
        row = tl.gather(next_row, tl.maximum(named, 0), 0) + tl.sum(is_ahead.to(tl.int32), 0)
        tl.store(token_ptr + row, slot // TOP_K, named >= 0)
        tl.store(row_ptr + slot, row, named >= 0)
        next_row += histogram_of(named, next_row.shape[0])


@triton.jit
def list_tiles(
    rows: tl.tensor, tile_ptr: tl.tensor, tile_count_ptr: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    """Stores the table of tiles and its length, from the number of rows that each expert has."""
    tiles = tl.cdiv(rows, BLOCK_M)
    end_row, first_tile = tl.cumsum(rows, 0), tl.cumsum(tiles, 0) - tiles
    tl.store(tile_count_ptr, tl.sum(tiles))
    for index in range(tl.max(tiles)):
        entry = tile_ptr + (first_tile + index) * TILE_FIELDS
        tl.store(entry, tl.arange(0, rows.shape[0]), index < tiles)
        tl.store(entry + 1, end_row - rows + index * BLOCK_M, index < tiles)
        tl.store(entry + 2, end_row, index < tiles)


@triton.jit
def read_tile(tile_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:
    entry = tile_ptr + index * TILE_FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


compute_cache_keys(globals())
