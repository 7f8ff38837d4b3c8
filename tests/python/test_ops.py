"""Every case of the table: against its contract, under opcheck, compiled and captured."""

import cases_others  # noqa: F401
import cases_vllm  # noqa: F401
import contracts
import pytest
import torch
from cases import BUILDERS, Written, build
from torch.utils._pytree import tree_leaves


@pytest.fixture(params=BUILDERS)
def case(request):
    return build(request.param)


def returned_tensors(result):
    return [] if result is None else tree_leaves(result)


def check(case, arguments, result):
    for wanted, actual in zip(case.returns, returned_tensors(result), strict=True):
        contracts.assert_rows_close(actual, wanted.expected, case.tolerance)
    for given, actual in zip(tree_leaves(case.arguments), tree_leaves(arguments), strict=True):
        if isinstance(given, Written):
            contracts.assert_rows_close(actual, given.expected, case.tolerance)
        elif isinstance(given, torch.Tensor):
            assert torch.equal(actual.cpu().double(), given.double())


def compiled(case, backend):
    op = case.op
    torch.compiler.reset()
    return torch.compile(lambda *arguments: op(*arguments), fullgraph=True, backend=backend)


def test_exactly_the_written_arguments_are_marked(case):
    for parameter, given in zip(case.op._schema.arguments, case.arguments):
        if given is not None:
            written = any(isinstance(leaf, Written) for leaf in tree_leaves(given))
            assert written == (parameter.alias_info is not None and parameter.alias_info.is_write), parameter.name


def test_traces_without_a_gpu(case):
    result = compiled(case, "aot_eager")(*case.arguments_on("meta"))
    wanted = [output.blank("meta") for output in case.returns]
    assert [(y.shape, y.dtype) for y in returned_tensors(result)] == [(y.shape, y.dtype) for y in wanted]


def test_refuses_cpu_tensors(case):
    with pytest.raises(RuntimeError, match="is not on a GPU"):
        case.op(*case.arguments_on("cpu"))


def test_refuses_one_tensor_without_data(case):
    first, *others = case.arguments_on("cpu")
    with pytest.raises(RuntimeError, match="is on meta"):
        case.op(first.to("meta"), *others)


@pytest.mark.gpu
def test_meets_its_contract_captured_and_eager(case):
    """The first call is captured, so that it also makes its plan there."""
    arguments, graph = case.arguments_on("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case.op(*arguments)
    graph.replay()
    check(case, arguments, result)
    arguments = case.arguments_on("cuda")
    check(case, arguments, case.op.overloadpacket(*arguments))


@pytest.mark.gpu
def test_meets_its_contract_compiled(case):
    arguments = case.arguments_on("cuda")
    check(case, arguments, compiled(case, "inductor")(*arguments))


@pytest.mark.gpu
def test_passes_opcheck(case, monkeypatch):
    # opcheck looks for writes with allclose, which does not take 8-bit floats.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    torch.library.opcheck(case.op, case.arguments_on("cuda"))


def test_the_marlin_packer_gives_known_words():
    c, n = torch.arange(32)[:, None], torch.arange(64)
    codes = (3 * c + 5 * n + c // 4 + n // 8)[None]
    for bits, words in ((4, [0x6CD339A0, 0x8EF55BC2, 0xE45BB128]), (8, [0x1D031A00, 0x462C4329, 0xEAD0E7CD])):
        packed = contracts.marlin_weights(codes % (1 << bits), bits)
        assert (packed[0, 0, [0, 1, 5]].long() & 0xFFFFFFFF).tolist() == words
