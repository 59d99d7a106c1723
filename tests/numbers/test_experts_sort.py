"""Both sorts of slots by expert, against torch's stable sort."""

import random

import pytest
import torch

from autotune_kernels.experts_plans import Routing
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import local_ids
from autotune_kernels.gpu import grouped
from rig import DEVICE, INTERPRETED, ON_GPU, WHERE, needs_gpu, needs_kernels

pytestmark = [needs_kernels, pytest.mark.usefixtures("poisoned_scratch")]


def sorter(experts, top_k, block_m):
    pdl = int(ON_GPU and DEVICE.has_dependent_launch)
    return grouped.QuantizeAndSort(ExpertsProblem(experts, top_k, 16, 16), block_m, pdl)


def draw_routing(draw, m, top_k, experts, mapped):
    """From uniform to nearly one expert, and with ids that name none. A map comes with 64-bit ids."""
    torch.manual_seed(draw.getrandbits(32))
    names = 2 * experts if mapped else experts
    popularity = (1.0 + torch.randperm(names)) ** -draw.choice([0, 1, 4])
    ids = torch.multinomial(popularity, m * top_k, replacement=True).view(m, top_k)
    for stray in (-1, names):
        ids[torch.rand(m, top_k) < draw.choice([0, 0.1])] = stray
    places = (torch.randperm(names) - experts).clamp_min(-1).int().to(WHERE) if mapped else None
    return Routing(ids.to(WHERE, torch.int64 if mapped else torch.int32), None, places)


def assert_sorts(sort, routing, experts, block_m):
    m, top_k = routing.ids.shape
    tokens, rows, (table, length) = sort(
        torch.zeros(m, 16, dtype=torch.bfloat16, device=WHERE), routing, None
    )

    named = local_ids(routing.ids, experts, routing.expert_map).flatten().cpu()
    order = named.argsort(stable=True)[(named < 0).sum() :]
    assert torch.equal(tokens.cpu()[: len(order)].long(), order // top_k)
    want = torch.full_like(named, -1).long().index_put_((order,), torch.arange(len(order)))
    assert torch.equal(rows.cpu().long(), want)
    ends = named[order].bincount(minlength=experts).cumsum(0).tolist()
    tiles = [
        [expert, first, end]
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        for first in range(start, end, block_m)
    ]
    assert length.item() == len(tiles) and table[: len(tiles), :3].tolist() == tiles


@pytest.mark.parametrize("mapped", [False, True], ids=["ids", "map"])
@pytest.mark.parametrize(
    ("experts", "top_k", "block_m"),
    [
        *((*sizes, block_m) for sizes in ((1, 1), (7, 3)) for block_m in (16, 128)),
        (40, 8, 32),
        (129, 6, 64),
        (256, 8, 128),
        (4096, 2, 64),
        pytest.param(4096, 2, 16, marks=needs_gpu),
    ],
)
def test_random_routings(experts, top_k, block_m, mapped):
    sort, draw = sorter(experts, top_k, block_m), random.Random(f"{experts} {mapped}")
    most_slots = 1200 if INTERPRETED else 100_000
    for m in (1, 128, *(draw.randint(2, most_slots // top_k) for _ in range(1 if INTERPRETED else 20))):
        assert_sorts(sort, draw_routing(draw, m, top_k, experts, mapped), experts, block_m)


@pytest.mark.parametrize("block_m", [16, 64])
def test_no_slot_names_an_expert(block_m):
    ids = torch.full((150, 2), -1, dtype=torch.int32, device=WHERE)
    assert_sorts(sorter(3, 2, block_m), Routing(ids, None), 3, block_m)


@pytest.mark.parametrize("m", [128, 129, 350])
def test_more_slots_make_the_chunks_longer(m, monkeypatch):
    monkeypatch.setattr(grouped, "MOST_CHUNKS", 3)
    assert_sorts(sorter(5, 3, 64), draw_routing(random.Random(m), m, 3, 5, False), 5, 64)


@needs_gpu
@pytest.mark.parametrize("block_m", [16, 128])
def test_half_a_million_tokens(block_m):
    routing = draw_routing(random.Random(0), 500_001, 8, 256, True)
    assert_sorts(sorter(256, 8, block_m), routing, 256, block_m)
