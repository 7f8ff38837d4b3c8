import contracts as plain
import torch
from cases import EXPERTS, HIDDEN, SLOTS, TOKENS, TOP_K, WIDTH, Case, Written, case
from contracts import EXACT, normal

ops = torch.ops.moejit
UINT4B8, UINT8B128, UINT4 = 0x4000000100400, 0x4000001000800, 0x4000000000400
FLOAT8, FLOAT4 = 0xA000000010304, 0x2000000010102
BLOCK = 4


def top_k_outputs(weights, ids, padding=None, id_dtype=torch.int32):
    if padding is not None:
        weights, ids = weights * ~padding[:, None], ids.masked_fill(padding[:, None], -1)
    choice_major = torch.arange(ids.numel(), dtype=torch.int32).view(ids.shape[::-1]).T
    return Written(weights, torch.float32), Written(ids, id_dtype), Written(choice_major)


@case(fp32={}, bf16_ties={"dtype": torch.bfloat16, "id_dtype": torch.int64})
def topk_softmax(dtype=torch.float32, id_dtype=torch.int32):
    logits = normal(300, 256, dtype=dtype)
    outputs = top_k_outputs(*plain.top_k(logits.double().softmax(-1), logits, 8), id_dtype=id_dtype)
    return Case(ops.topk_softmax.default, (*outputs, logits), tolerance=EXACT)


@case(softmax={"sigmoid": False}, sigmoid={"sigmoid": True})
def topk_with_options(sigmoid):
    logits, bias, padding = torch.randn(TOKENS, 60), 0.1 * torch.randn(60), torch.arange(TOKENS) % 3 == 2
    scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(-1)
    weights, ids = plain.top_k(scores, scores + bias, 4)
    op, scale = (ops.topk_sigmoid, [2.5]) if sigmoid else (ops.topk_softmax, [])
    outputs = top_k_outputs(plain.normalised(weights) * (2.5 if sigmoid else 1), ids, padding)
    return Case(op.default, (*outputs, logits, True, bias, *scale, padding), tolerance=EXACT)


@case()
def topk_sigmoid():
    logits = normal(TOKENS, 60, dtype=torch.float16)
    outputs = top_k_outputs(*plain.top_k(logits.double().sigmoid(), logits, 4), id_dtype=torch.uint32)
    return Case(ops.topk_sigmoid.default, (*outputs, logits), tolerance=EXACT)


@case(logits={"form": 1}, scores={"form": 0}, with_sums={"form": None})
def grouped_topk(form):
    logits, bias = torch.randn(TOKENS, 256), 0.1 * torch.randn(256)
    scores = logits.sigmoid()
    weights, ids = plain.top_k(scores.double(), plain.in_best_groups(scores + bias, 8, 4), 8)
    returns = (Written(2.5 * plain.normalised(weights), torch.float32), Written(ids))
    settings = (8, 4, 8, True, 2.5)
    if form is None:
        return Case(ops.grouped_topk.with_sums, (scores, scores + bias, *settings), returns, EXACT)
    return Case(ops.grouped_topk.default, (logits if form else scores, *settings, bias, form), returns, EXACT)


@case(few={}, many={"tokens": 3000, "dtype": torch.int64}, int16={"dtype": torch.int16})
def moe_align_block_size(tokens=TOKENS, dtype=torch.int32):
    ids = plain.random_choice(tokens, 256, 8)[1].to(dtype)
    return Case(ops.moe_align_block_size.default, (ids, 256, 7, *map(Written, plain.align(ids, 256, 7))))


@case()
def moe_align_block_size_with_map():
    ids = plain.random_choice(TOKENS, EXPERTS, TOP_K)[1]
    expert_map = torch.tensor([-1, 2, -1, 0, -1, 1, 3, -1], dtype=torch.int32)
    local = expert_map[ids]
    kept = torch.arange(SLOTS, dtype=torch.int32).masked_fill(local.flatten() < 0, -1)[:, None]
    outputs = map(Written, plain.align(local, EXPERTS, BLOCK))
    return Case(ops.moe_align_block_size.default, (ids, EXPERTS, BLOCK, *outputs, expert_map, Written(kept)))


@case()
def sgl_moe_align_block_size():
    ids = plain.random_choice(100, 256, 8)[1]
    return Case(ops.sgl_moe_align_block_size.default, (ids, 256, 16, *map(Written, plain.align(ids, 256, 16))))


@case(bf16={}, fp32={"dtype": torch.float32})
def moe_sum(dtype=torch.bfloat16):
    rows = normal(TOKENS, TOP_K, HIDDEN, dtype=dtype)
    return Case(ops.moe_sum.default, (rows, Written(rows.double().sum(1), dtype)))


@case()
def moe_sum_with_map():
    rows, ids = normal(TOKENS, TOP_K, HIDDEN), torch.randint(-1, 4, (TOKENS, TOP_K), dtype=torch.int32)
    kept = (ids == 1) | (ids == 3)
    expected = Written((rows.double() * kept[..., None]).sum(1), rows.dtype)
    rows[~kept] = 1e30
    return Case(ops.moe_sum.default, (rows, expected, ids, torch.tensor([-1, 0, -1, 1], dtype=torch.int32)))


class IntegerWeights:
    """[E, K, N] codes with a group for each column of K, and the [E, N, K] matrices that they stand for."""

    def __init__(self, bits, groups, has_zeros, dtype, group_index=None):
        self.codes = torch.randint(1 << bits, (EXPERTS, HIDDEN, WIDTH))
        self.scales = ((0.5 + torch.rand(EXPERTS, groups, WIDTH)) / (1 << bits)).to(dtype)
        self.zeros = torch.randint(1 << bits, self.scales.shape) if has_zeros else None
        zeros = self.zeros if has_zeros else torch.full(self.scales.shape, 1 << bits - 1)
        if group_index is None:
            group_index = (torch.arange(HIDDEN) // (HIDDEN // groups)).expand(EXPERTS, -1)
        index = group_index.long()[..., None].expand_as(self.codes)
        self.matrices = ((self.codes - zeros.gather(1, index)) * self.scales.double().gather(1, index)).mT


class Product:
    """An MLP's first GEMM, with an input row for each token, or its second, with one for each slot and weights."""

    def __init__(self, matrices, dtype, second, bias=None, remote=None):
        self.weights, self.ids = plain.random_choice(TOKENS, EXPERTS, TOP_K)
        self.top_k = 1 if second else TOP_K
        self.input = normal(SLOTS // self.top_k, HIDDEN, dtype=dtype)
        entries, owners, used = plain.align(self.ids, EXPERTS, BLOCK)
        ids = self.ids
        if remote is not None:
            owners, ids = owners.masked_fill(owners == remote, -1), ids.masked_fill(ids == remote, -1)
        self.blocks = (entries, owners, used)
        expected = plain.slot_products(
            self.input.view(TOKENS, TOP_K, -1) if second else self.input, matrices, ids, bias
        )
        self.expected = expected * self.weights[..., None] if second else expected


@case(
    int4={"bits": 4, "groups": 2, "has_zeros": False, "dtype": torch.bfloat16, "second": False},
    int4_zeros={"bits": 4, "groups": 8, "has_zeros": True, "dtype": torch.float16, "second": True},
    int8_zeros={"bits": 8, "groups": 4, "has_zeros": True, "dtype": torch.bfloat16, "second": True},
)
def moe_wna16_gemm(bits, groups, has_zeros, dtype, second):
    weights = IntegerWeights(bits, groups, has_zeros, dtype)
    product = Product(weights.matrices, dtype, second, remote=3)
    zeros = plain.pack(weights.zeros, bits, torch.uint8).mT.contiguous() if has_zeros else None
    matrix = (plain.pack(weights.codes.mT, bits, torch.uint8), weights.scales.mT.contiguous(), zeros)
    output = Written(product.expected, dtype)
    slots = (product.weights if second else None, *product.blocks, product.top_k)
    return Case(ops.moe_wna16_gemm.default, (product.input, output, *matrix, *slots, BLOCK, 128, 128, bits), (output,))


def marlin_integers(type_id, groups, dtype, act_order=False, is_k_full=True):
    """The matrices, then Marlin's weights, scales, zeros, g_idx and perm."""
    bits = 8 if type_id == UINT8B128 else 4
    order = torch.rand(EXPERTS, HIDDEN).argsort()
    group_index = torch.arange(HIDDEN).expand(EXPERTS, -1) // (HIDDEN // groups)
    if not is_k_full:
        group_index = torch.randint(groups, (EXPERTS, HIDDEN)).sort().values
    weights = IntegerWeights(bits, groups, type_id == UINT4, dtype, group_index)
    absent = torch.empty(EXPERTS, 0, dtype=torch.int32)
    matrices, ordering = weights.matrices, (absent, absent)
    if act_order:
        matrices = matrices.gather(2, order.argsort()[:, None].expand_as(matrices))
        ordering = (group_index.int(), order.int())
    zeros = absent if weights.zeros is None else plain.marlin_zeros(weights.zeros, bits)
    return matrices, (plain.marlin_weights(weights.codes, bits), plain.marlin_scales(weights.scales), zeros, *ordering)


@case(
    uint4b8={"type_id": UINT4B8, "groups": 2, "second": False},
    uint4={"type_id": UINT4, "groups": 4, "second": True},
    uint8b128_whole_rows={"type_id": UINT8B128, "groups": 1, "second": True},
    act_order={"type_id": UINT4B8, "groups": 8, "second": False, "act_order": True},
    shard_of_k={"type_id": UINT4B8, "groups": 5, "second": True, "act_order": True, "is_k_full": False},
)
def marlin_gemm_moe(type_id, groups, second, act_order=False, is_k_full=True):
    matrices, (codes, *others) = marlin_integers(type_id, groups, torch.float16, act_order, is_k_full)
    product = Product(matrices, torch.float16, second)
    locks = torch.zeros(32, dtype=torch.int32)
    tensors = (product.input, codes, product.blocks[0], product.weights, product.ids, *others, locks)
    settings = (type_id, TOKENS, WIDTH, HIDDEN, is_k_full, EXPERTS, TOP_K, BLOCK, not second, second)
    return Case(ops.marlin_gemm_moe.default, (*tensors, *settings), (Written(product.expected, torch.float16),))


def marlin_slots(product, type_id):
    locks = torch.zeros(32, dtype=torch.int32)
    sizes = (len(product.input), WIDTH, HIDDEN)
    return (locks, *product.blocks, product.weights, BLOCK, product.top_k, product.top_k == 1, type_id, *sizes)


@case(bias={"second": True, "act_order": False}, act_order={"second": False, "act_order": True})
def moe_wna16_marlin_gemm(second, act_order):
    matrices, (codes, scales, _, *ordering) = marlin_integers(UINT4B8, 2, torch.bfloat16, act_order)
    bias = normal(EXPERTS, WIDTH) if second else None
    product = Product(matrices, torch.bfloat16, second, bias, remote=3)
    output = Written(product.expected.flatten(0, 1), torch.bfloat16)
    matrix = (codes, plain.marlin_scales(bias[:, None])[:, 0] if second else None, scales, None, None, None, *ordering)
    arguments = (product.input, output if second else None, *matrix, *marlin_slots(product, UINT4B8))
    return Case(ops.moe_wna16_marlin_gemm.default, (*arguments, True, False, True, False, -1, -1, -1), (output,))


@case(fp8={"kind": "fp8"}, mxfp4={"kind": "mxfp4"}, nvfp4={"kind": "nvfp4"})
def moe_wna16_marlin_gemm_on_floats(kind):
    """vLLM stores the scales of fp8, and nvfp4's global scale, times a power of two that depends on the dtype."""
    group = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}[kind]
    shape, global_scale = (EXPERTS, HIDDEN // group, WIDTH), None
    codes = torch.randint(16, (EXPERTS, HIDDEN, WIDTH))
    values = plain.E2M1[codes]
    if kind == "fp8":
        values = normal(*codes.shape, scale=64, dtype=torch.float8_e4m3fn)
        codes = values.view(torch.uint8)
        stored = (0.5 + torch.rand(shape)).half()
        scales, stored = stored.double() / 2**8, plain.marlin_scales(stored)
    elif kind == "mxfp4":
        exponents = torch.randint(120, 126, shape, dtype=torch.uint8)
        scales, stored = 2.0 ** (exponents - 127.0), plain.marlin_byte_scales(exponents).view(torch.float8_e8m0fnu)
    else:
        e5m3, global_scale = torch.randint(128, 160, shape, dtype=torch.int16), 64 + 64 * torch.rand(EXPERTS)
        scales = (e5m3 << 7).view(torch.float16).double() * global_scale[:, None, None] / 2**14
        stored = plain.marlin_byte_scales(e5m3.byte()).view(torch.float8_e4m3fn)
    product = Product((values.double() * scales.repeat_interleave(group, 1)).mT, torch.float16, second=False)
    matrix = (plain.marlin_weights(codes, 8 if kind == "fp8" else 4), None, stored, global_scale, None)
    slots = marlin_slots(product, FLOAT8 if kind == "fp8" else FLOAT4)
    output = Written(product.expected.flatten(0, 1), torch.float16)
    arguments = (product.input, output, *matrix, *slots, False, True, False)
    return Case(ops.moe_wna16_marlin_gemm.without_act_order, arguments, (output,))
