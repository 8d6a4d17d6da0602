import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_rfvi as rfvi
from pyro_rfvi import networks
from pyro_rfvi.networks.standardize import Standardize
from pyro_rfvi.training import prepare, untouched
from pyro_rfvi.training.prepare import prepare_run
from tests.toys import blobs, curve

from .test_fit import QUIET, fit

INITIALIZERS = [nn.init.xavier_uniform_, nn.init.xavier_normal_, nn.init.kaiming_normal_, nn.init.orthogonal_]


def trained(network, x, y, steps=60):
    adam = torch.optim.Adam(network.parameters(), 0.02, fused=True)
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    for _ in range(steps):
        adam.zero_grad()
        loss(network(x).squeeze(1), y).backward()
        adam.step()
    return network


def second_member(network, data, **options):
    return prepare_run(network, data, {"seed": 0, "device": "cpu", **options}, member=1)


def changes(run, network):
    """Whether a layer was put before the network, and whether its first weights were changed."""
    backbone = run.bnn.backbone
    is_scaled = any(isinstance(layer, Standardize) for layer in backbone.modules())
    return is_scaled, not torch.equal(next(backbone.parameters()), next(network.parameters()))


def tiny_bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return BertForSequenceClassification(BertConfig(vocab_size=50, num_labels=3, **sizes))


@pytest.mark.parametrize("zero_bias", [False, True])
@pytest.mark.parametrize("initialize", [lambda weight: None, *INITIALIZERS])
def test_stock_draws_are_told_from_trained_weights(initialize, zero_bias):
    torch.manual_seed(0)
    for _ in range(10):
        network = networks.mlp(8, 3, (50, 20))
        for layer in network[::2]:
            initialize(layer.weight)
            layer.bias.data *= not zero_bias
        assert untouched.is_untouched(network)
        assert not untouched.looks_trained(network)
    trained(network, *blobs(width=8))
    assert not untouched.is_untouched(network[:-1])
    assert untouched.looks_trained(network[:-1])


def test_new_networks_of_other_kinds_are_untouched():
    torch.manual_seed(0)
    recurrent, tried = nn.LSTM(8, 32), networks.small_cnn(3, image_size=8)
    recurrent.bias_ih_l0.data[32:64] = 1  # an open forget gate
    tried(torch.randn(2, 1, 8, 8))
    others = [torchvision.models.shufflenet_v2_x0_5(), timm.create_model("test_vit"), networks.mlp(30, 2).bfloat16()]
    assert all(untouched.is_untouched(network) for network in [recurrent, tried, tiny_bert(), *others])


def test_a_new_network_that_favours_the_common_class_is_new():
    torch.manual_seed(0)
    z = torch.randn(600, 4)
    data = (z * torch.tensor([10, 0.01, 1, 5]) + torch.tensor([40, 0, 0, 20]), (z[:, 0] > 1.5).long())
    for _ in range(20):
        run = second_member(network := networks.mlp(4, 2), data)
        assert (run.bnn.recipe["pretrained"], run.settings.lr, changes(run, network)) == (False, 0.01, (True, True))


def test_a_trained_network_with_a_new_head_is_left_alone():
    torch.manual_seed(0)
    x, y = blobs(classes=2, width=8)
    network = trained(networks.mlp(8, 2), x := 10 * x, y)
    for _ in range(20):
        network[2].reset_parameters()
        run = second_member(network, (x, y))
        assert (run.bnn.recipe["pretrained"], run.bnn.recipe["head_fits"]) == (True, False)
        assert changes(run, network) == (False, False)


def test_the_users_word_is_believed():
    (x, y), new = blobs(), networks.mlp(4, 3)
    old = trained(copy.deepcopy(new), x := 10 * x, y)
    run = second_member(new, (x, y), pretrained=True)
    assert (run.settings.lr, changes(run, new)) == (0.001, (False, False))
    run = second_member(old, (x, y), pretrained=False)
    assert (run.settings.lr, changes(run, old), run.splits.objection) == (0.01, (True, True), None)
    with pytest.raises(TypeError, match="True, False or None"):
        fit(new, (x, y), pretrained="weights.pt")


def test_weights_of_unknown_origin_keep_the_full_rate_and_their_values():
    network, (x, y) = networks.mlp(4, 3), blobs()
    network[0].weight.data *= 30
    run = second_member(network, (10 * x, y))
    assert (run.settings.lr, changes(run, network)) == (0.01, (False, False))
    first, second = rfvi.fit_ensemble(network, (x, y), members=2, method="map", epochs=2, **QUIET).members
    assert not torch.equal(first.posterior.loc, second.posterior.loc)


@pytest.mark.parametrize("std", [0.01, 0.1, 1.0])
def test_normal_weights_and_biases_are_not_taken_for_trained(std):
    network = networks.mlp(4, 3, (64, 64))
    for weight in network.parameters():
        nn.init.normal_(weight, 0, std)
    assert not prepare(network, blobs(), validation=0.1).bnn.recipe["pretrained"]


def test_a_hugging_face_checkpoint_is_fine_tuned_and_a_bare_config_is_not(tmp_path):
    new, data = tiny_bert(), ({"input_ids": torch.randint(50, (48, 6))}, torch.arange(48) % 3)
    new.save_pretrained(tmp_path)
    loaded = type(new).from_pretrained(tmp_path)
    for network, rate in [(loaded, 1e-4), (new, 0.01)]:
        run = second_member(network, data)
        kept = torch.equal(run.bnn.backbone.network.bert.pooler.dense.weight, network.bert.pooler.dense.weight)
        assert (run.settings.lr, kept) == (rate, network is loaded)


@pytest.mark.parametrize("task", ["classes", "rare class", "amounts", "standardised amounts"])
def test_calibration_refuses_rows_that_the_network_may_have_seen(task):
    torch.manual_seed(0)
    x, y = blobs(400) if task == "classes" else curve(400)
    y = (y > y.quantile(0.98)).long() if task == "rare class" else y
    network = trained(networks.mlp(4, 1 if y.is_floating_point() else int(y.max()) + 1), x, y)
    y = 50 + 9 * y if task == "standardised amounts" else y
    untrained = {"callback": lambda bnn, row: pytest.fail("it trained")}
    with pytest.raises(ValueError, match="never seen as validation="):
        fit(network, (x, y), **untrained)
    with pytest.raises(ValueError, match="never seen as validation="):
        rfvi.fit_ensemble(network, (x, y), folds=True, **QUIET, **untrained)
    for options in ({"validation": 0.1}, {"calibrate": False}):
        assert fit(network, (x, y), method="map", epochs=1, **options).recipe["head_fits"]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_weights_train_in_float32(half):
    network = networks.mlp(4, 3).to(half)
    bnn = fit(network, blobs(), method="map")
    assert {weight.dtype for weight in bnn.parameters()} == {torch.float32}
    assert (network[0].weight.dtype, bnn.recipe["device"]) == (half, "cpu")


def test_a_chosen_batch_size_bounds_every_pass():
    network, sizes = networks.mlp(4, 3), []
    network[0].register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    assert fit(network, blobs(300), batch_size=8, accumulate=2, epochs=1).recipe["chunk_size"] == 16
    assert max(sizes) <= 16
    assert prepare(network, DataLoader(TensorDataset(*blobs()), 5)).bnn.recipe["chunk_size"] == 20
    assert prepare(network, blobs()).bnn.recipe["chunk_size"] is None
