"""The ops' arithmetic and layouts in plain PyTorch, on the CPU and in double precision. Nothing here uses moejit."""

import torch
import torch.nn.functional as F

EXACT = 1e-5
SIXTEEN_BIT = 0.006
QUANTISED = 0.10
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def assert_rows_close(actual, expected, tolerance=SIXTEEN_BIT):
    """Integers must be equal. Each row of floats must be within a relative L2 error, so a row of zeros is exact."""
    actual = actual.cpu()
    assert actual.shape == expected.shape
    if not expected.is_floating_point():
        assert actual.tolist() == expected.tolist()
        return
    error = (actual.double() - expected.double()).norm(dim=-1)
    size = expected.double().norm(dim=-1)
    assert (error <= tolerance * size).all(), f"the worst row is off by {(error / size.clamp(min=1e-30)).max():.4g}"


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape) * scale).to(dtype)


def top_k(scores, ranked, k):
    """Best first, with ties to the lower id."""
    ids = ranked.argsort(dim=-1, descending=True, stable=True)[:, :k]
    return scores.gather(1, ids), ids.int()


def in_best_groups(ranked, groups, kept):
    by_group = ranked.unflatten(1, (groups, -1))
    worth = by_group.topk(2).values.sum(-1)
    dropped = worth < worth.topk(kept).values[:, -1:]
    return by_group.masked_fill(dropped[..., None], -torch.inf).flatten(1)


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


def random_choice(tokens, experts, k):
    logits = torch.randn(tokens, experts)
    return top_k(logits.softmax(-1), logits, k)


def slots_by_expert(ids, experts):
    flat = ids.flatten().tolist()
    return [[slot for slot, chosen in enumerate(flat) if chosen == expert] for expert in range(experts)]


def align(ids, experts, block, entry=lambda slot: slot, padding=None, tail=-1):
    """The three outputs, in the sizes that vLLM gives them."""
    padding = ids.numel() if padding is None else padding
    entries, owners = [], []
    for expert, slots in enumerate(slots_by_expert(ids, experts)):
        blocks = -(-len(slots) // block)
        entries += [entry(slot) for slot in slots] + [padding] * (blocks * block - len(slots))
        owners += [expert] * blocks
    capacity = ids.numel() + experts * (block - 1)
    lists = (
        entries + [padding] * (capacity - len(entries)),
        owners + [tail] * (-(-capacity // block) - len(owners)),
        [len(entries)],
    )
    return tuple(torch.tensor(values, dtype=torch.int32) for values in lists)


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def gelu(values):
    return F.gelu(values, approximate="tanh")


def geglu(both):
    gate, up = both.chunk(2, -1)
    return gelu(gate) * up


def slot_products(rows, matrices, ids, bias=None):
    """[T, k, N] from `rows` [T, K] or [T, k, K] and `matrices` [E, N, K]. A slot without an expert gets zeros."""
    rows = rows.double() if rows.dim() == 3 else rows.double()[:, None].expand(-1, ids.shape[1], -1)
    result = torch.zeros(*ids.shape, matrices.shape[1], dtype=torch.float64)
    for expert, matrix in enumerate(matrices.double()):
        result[ids == expert] = rows[ids == expert] @ matrix.T + (0 if bias is None else bias[expert].double())
    return result


def experts_sum(x, gate_up, down, weights, ids, activation=swiglu, gate_up_bias=None, down_bias=None):
    middle = activation(slot_products(x, gate_up, ids, gate_up_bias))
    return (slot_products(middle, down, ids, down_bias) * weights.double()[..., None]).sum(1)


def quantise(values, dtype, axes=-1):
    """Codes, their fp32 scales over `axes`, and the values that they stand for."""
    scales = values.float().abs().amax(axes, keepdim=True) / (127 if dtype == torch.int8 else 448)
    codes = values.float() / scales
    codes = (codes.round() if dtype == torch.int8 else codes).to(dtype)
    return codes, scales, codes.double() * scales


def pack(codes, bits, dtype):
    """Along the last axis, with the first code in the lowest bits."""
    fields = codes.long().unflatten(-1, (-1, 8 * dtype.itemsize // bits))
    return (fields << (bits * torch.arange(fields.shape[-1]))).sum(-1).to(dtype).contiguous()


def placed(values, positions):
    """Element i of the last axis goes to positions[i]."""
    return values[..., positions.argsort()].contiguous()


def marlin_weights(codes, bits):
    """From `codes` [E, K, N]."""
    experts, depth, width = codes.shape
    c, n = torch.arange(16)[:, None], torch.arange(width)
    lane, j, h, u, o = 4 * (n % 8) + c % 8 // 2, n % 64 // 16, n % 16 // 8, c // 8, c % 2
    if bits == 4:
        field = 8 * (128 * (n // 64) + 4 * lane + j) + 4 * o + 2 * h + u
    else:
        field = 4 * (256 * (n // 64) + 8 * lane + 2 * j + h) + 2 * o + u
    return pack(placed(codes.reshape(experts, depth // 16, 16 * width), field.flatten()), bits, torch.int32)


def marlin_columns(width, grouped):
    n = torch.arange(width)
    if grouped:
        return 64 * (n // 64) + 8 * (n % 8) + n % 64 // 8
    return 32 * (n // 32) + 8 * (n % 8 // 2) + 2 * (n % 32 // 8) + n % 2


def marlin_scales(scales):
    """From [E, groups, N]."""
    return placed(scales, marlin_columns(scales.shape[2], scales.shape[1] > 1))


def marlin_byte_scales(scales):
    columns = marlin_columns(scales.shape[2], True)
    return placed(scales, columns & ~3 | columns % 2 * 2 | columns // 2 % 2)


def marlin_zeros(zeros, bits):
    columns, per_word = marlin_columns(zeros.shape[2], True), 32 // bits
    field = columns % per_word // 2 + per_word // 2 * (columns % 2)
    return pack(placed(zeros, columns // per_word * per_word + field), bits, torch.int32)
