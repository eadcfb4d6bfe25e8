import pytest
import torch
import torch.nn.functional as F

from pipeline.model.llada.quantizer import NOT_FINITE, UNSETTLED, Quantizer

both_ways = pytest.mark.parametrize("shortlist", [False, True], ids=["float32", "fp16-shortlist"])


def parts(tokens=500, codes=300, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (tokens, 24), (codes, 16), (16, 24), (16,)
    features, codebook, weight, bias = (torch.randn(s, generator=generator) for s in shapes)
    return features, codebook * torch.rand(codes, 1, generator=generator), weight, bias


def cosines(features, codebook, weight, bias):
    projected = F.linear(features.double(), weight.double(), bias.double())
    return F.normalize(projected, dim=1) @ F.normalize(codebook.double(), dim=1).T


@both_ways
@pytest.mark.parametrize(("scale", "codes"), [(1e-2, 300), (1, 1024), (1e6, 640), (1e25, 300)])
def test_the_highest_cosine_wins_at_any_scale_and_across_chunks(shortlist, scale, codes):
    features, *layers = parts(tokens=4500, codes=codes)
    features *= scale
    assert torch.equal(
        Quantizer(*layers, shortlist)(features), cosines(features, *layers).argmax(1)
    )


@both_ways
@pytest.mark.parametrize("copies", [2, 9, 32])
def test_the_lowest_index_wins_a_tie(shortlist, copies):
    features, codebook, *layer = parts(codes=32)
    ids = Quantizer(codebook.repeat(copies, 1), *layer, shortlist)(features)
    assert torch.equal(ids, cosines(features, codebook, *layer).argmax(1))


@both_ways
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_feature_that_is_not_finite_gets_no_id(shortlist, value):
    features, *layers = parts(tokens=5, codes=640)
    features[3, 7] = value
    assert (Quantizer(*layers, shortlist)(features) == NOT_FINITE).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("codes", [300, 1024])
def test_the_shortlist_decides_nearly_every_token(codes):
    features, *layers = parts(codes=codes)
    assert (
        Quantizer(*layers, fp16_shortlist=True).propose(features) == UNSETTLED
    ).float().mean() < 0.02


def test_codes_too_close_for_fp16_are_settled_in_float32():
    features, codebook, *layer = parts(codes=10)
    jitter = torch.randn(200, 16, generator=torch.Generator().manual_seed(1))
    crowded = F.normalize(codebook, dim=1).repeat(20, 1) + 1e-4 * jitter
    quantizer = Quantizer(crowded, *layer, fp16_shortlist=True)
    assert (quantizer.propose(features) == UNSETTLED).all()
    scores = cosines(features, crowded, *layer)
    chosen = scores.gather(1, quantizer(features)[:, None])[:, 0]
    assert (scores.amax(1) - chosen).max() < 1e-6


def test_proposing_never_asks_the_device_for_a_value():
    features, *layers = (part.to("meta") for part in parts(codes=1024))
    assert Quantizer(*layers, fp16_shortlist=True).propose(features).shape == (500,)
