"""A release of PyTorch that drops one of these names would only make the encoder slower."""

import pytest
import torch
import torch.nn.functional as F

from pipeline.model import torch_private


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
@pytest.mark.parametrize("gelu", ["", "none", "tanh"])
def test_onednns_linear_layer_is_there_and_equals_the_public_one(gelu):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(5, 8), (4, 8), (4,)])
    assert torch_private.has_onednn_linear()
    got = torch_private.onednn_linear(x, torch_private.onednn_weight(weight, 5), bias, gelu)
    wanted = F.linear(x, weight, bias)
    torch.testing.assert_close(got, F.gelu(wanted, approximate=gelu) if gelu else wanted)


def test_flash_attention_has_the_arguments_that_we_name():
    schema = torch.ops.aten._flash_attention_forward.default._schema
    names = [argument.name for argument in schema.arguments]
    assert names[7:10] == ["dropout_p", "is_causal", "return_debug_mask"]


def test_a_marked_tensor_compiles_once_for_any_number_of_rows():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    first = torch.ones(3, 2)
    torch_private.mark_rows_dynamic(first)
    double(first)
    double(torch.ones(5, 2))
    assert len(graphs) == 1
