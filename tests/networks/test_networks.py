import copy
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

from pyro_rfvi.data import inputs
from pyro_rfvi.networks import cut_head, from_timm, mlp, resnet18, resnet20, resnet50, small_cnn

TINY_VIT = {"img_size": 32, "embed_dim": 12, "depth": 1, "num_classes": 3}
TINY_TRANSFORMER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "num_labels": 3,
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Then(nn.Module):
    """A small network, with `finish(outputs, x)` applied after its last layer."""

    def __init__(self, finish, num_outputs=3):
        super().__init__()
        self.layers, self.finish = mlp(4, num_outputs, hidden=(5,)), finish

    def forward(self, x):
        return self.finish(self.layers(x), x)


def torchvision_vit():
    network = torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=3)
    network.heads.head.reset_parameters()  # it starts at zero, which any features would match
    return network


def bert():
    config = transformers.BertConfig(vocab_size=20, **TINY_TRANSFORMER)
    return transformers.BertForSequenceClassification(config)


def hugging_face_vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **TINY_TRANSFORMER))


def hugging_face_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def images(batch):
    return torch.randn(batch, 3, 32, 32)


def pixel_values(batch):
    return {"pixel_values": images(batch)}


def tokens(batch):
    mask = torch.tensor([1, 1, 1, 0, 0]).repeat(batch, 1)
    return {"input_ids": torch.randint(20, (batch, 5)), "attention_mask": mask}


def table(batch):
    return torch.randn(batch, 4)


NETWORKS = {
    "timm resnet": (partial(timm.create_model, "test_resnet", num_classes=3), images),
    "timm vit": (partial(timm.create_model, "vit_tiny_patch16_224", **TINY_VIT), images),
    "timm convnext": (partial(timm.create_model, "test_convnext", num_classes=3), images),
    "timm mobilenetv3": (partial(timm.create_model, "mobilenetv3_small_050", num_classes=3), images),
    "timm efficientnet": (partial(timm.create_model, "test_efficientnet", num_classes=3), images),
    "torchvision resnet": (partial(torchvision.models.resnet18, num_classes=3), images),
    "torchvision vit": (torchvision_vit, images),
    "torchvision googlenet": (
        partial(torchvision.models.googlenet, num_classes=3, init_weights=False),
        images,
    ),
    "hugging face bert": (bert, tokens),
    "hugging face vit": (hugging_face_vit, pixel_values),
    "hugging face resnet": (hugging_face_resnet, images),
    "resnet20": (partial(resnet20, 3), images),
    "resnet18": (partial(resnet18, 3, width=4), images),
    "resnet50": (partial(resnet50, 3, width=2), images),
    "small_cnn": (partial(small_cnn, 3, in_channels=3, image_size=32), images),
    "mlp": (partial(mlp, 4, 3), table),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_head_on_backbone_is_the_network(name):
    build, batch = NETWORKS[name]
    network, example, x = build().train(), batch(1), batch(3)
    with torch.device("meta"):
        backbone, head = cut_head(network, example)

    output = inputs.call(network.eval(), x)
    assert_close(head(backbone.eval()(x)), getattr(output, "logits", output))

    features = backbone.train()(x)
    assert features.shape == (3, head.in_features)
    features.sum().backward()
    assert next(backbone.parameters()).grad is not None
    assert all(weight.grad is None for weight in network.parameters())


def test_network_is_untouched_and_the_copy_keeps_its_flags():
    network = small_cnn(3, in_channels=3, image_size=32)
    network[0].requires_grad_(False)
    network[1].eval()
    before, x, random_state = copy.deepcopy(network), images(2), torch.get_rng_state()

    backbone, head = cut_head(network, x)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    copied = [*backbone.state_dict().values(), head.weight, head.bias]
    assert_close(copied, list(before.state_dict().values()), rtol=0, atol=0)
    for other in (network, backbone.network):
        assert [layer.training for layer in other.modules()] == [layer.training for layer in before.modules()]
    weights = [*backbone.parameters(), *head.parameters()]
    assert [weight.requires_grad for weight in weights] == [w.requires_grad for w in before.parameters()]
    assert {w.data_ptr() for w in weights}.isdisjoint(w.data_ptr() for w in network.parameters())


def test_bare_linear_gives_the_identity():
    network, x = nn.Linear(4, 2, bias=False).double(), table(3).double()
    backbone, head = cut_head(network, x.float().numpy())
    assert torch.equal(backbone(x), x)
    assert torch.equal(head.weight, network.weight)
    assert head.bias is None
    assert not list(backbone.parameters())


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("finish", [lambda f, x: f.squeeze(), lambda f, x: f.view(len(x)), lambda f, x: f[:, 0]])
def test_one_output_may_be_reshaped(finish, batch):
    network, x = Then(finish, num_outputs=1), table(batch)
    backbone, _ = cut_head(network, x)
    assert_close(backbone(x), network.layers[:-1](x))


def test_head_is_the_last_to_run_not_the_last_defined():
    network = Then(lambda f, x: f)
    network.unused, network.alias = nn.Linear(3, 7), network.layers[-1]
    backbone, head = cut_head(network, table(2))
    assert torch.equal(head.weight, network.alias.weight)
    assert head not in backbone.modules()


def test_mapping_goes_in_whole_when_forward_takes_no_keywords():
    class Sum(nn.Module):
        def forward(self, batch):
            return batch["a"] + batch["b"]

    x = {"a": table(2), "b": table(2)}
    backbone, _ = cut_head(nn.Sequential(Sum(), nn.Linear(4, 2)), x)
    assert_close(inputs.call(backbone, x), x["a"] + x["b"])


def test_labels_in_a_hugging_face_batch_are_harmless():
    x = tokens(2)
    labelled = {**x, "labels": torch.tensor([0, 2])}
    backbone, _ = cut_head(bert().eval(), labelled)
    assert_close(backbone(labelled), backbone(x))


def test_dropout_that_stays_on_is_accepted():
    class AlwaysDropout(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, training=True)

    _, head = cut_head(nn.Sequential(nn.Linear(4, 50), AlwaysDropout(), nn.Linear(50, 2)), table(2))
    assert head.in_features == 50


def test_backbone_pickles_and_serves_threads():
    network, batches = mlp(4, 3), [table(size) for size in range(1, 33)]
    backbone = pickle.loads(pickle.dumps(cut_head(network, table(1))[0]))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(backbone, batches)), [network[:-1](x) for x in batches])


def test_backbone_compiles_to_one_graph_and_exports():
    network = mlp(4, 3)
    backbone, _ = cut_head(network, table(1))
    compiled = torch.compile(backbone, backend="eager", fullgraph=True)
    exported = torch.export.export(backbone, (table(2),)).module()
    for x in table(4).split(2):
        assert_close(compiled(x), network[:-1](x))
        assert_close(exported(x), network[:-1](x))


def test_backbone_keeps_no_features_alive():
    backbone, _ = cut_head(mlp(4, 3), table(1))
    seen = []
    backbone.network[1].register_forward_hook(lambda layer, x, h: seen.append(weakref.ref(h)))
    backbone(table(2))
    assert seen[0]() is None


def test_backbone_raises_when_the_head_is_skipped():
    class Sometimes(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if len(x) < 3 else x

    backbone, _ = cut_head(Sometimes(nn.Linear(4, 4)), table(1))
    with pytest.raises(RuntimeError, match="did not run on this batch"):
        backbone(table(3))


class Cosine(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.normalize(x))


def positive_through_relu():
    network = nn.Sequential(nn.Linear(4, 1), nn.ReLU(inplace=True))
    nn.init.constant_(network[0].bias, 50)
    return network


def with_idle_linear():
    network = nn.Identity()
    network.idle = nn.Linear(4, 4)
    return network


@pytest.mark.parametrize(
    ("build", "batch", "message"),
    [
        (torchvision.models.squeezenet1_1, images, "SqueezeNet has no nn.Linear"),
        (
            partial(timm.create_model, "deit_tiny_distilled_patch16_224", **TINY_VIT),
            images,
            "'head_dist'.*Div",
        ),
        (lambda: mlp(4, 3).append(nn.Softmax(-1)), table, "comes from Softmax"),
        (lambda: mlp(4, 3).append(nn.LogSoftmax(-1)), table, "comes from LogSoftmax"),
        (lambda: Then(lambda f, x: f.sigmoid(), num_outputs=1), table, "comes from Sigmoid"),
        (positive_through_relu, table, "comes from Relu"),
        (lambda: Then(lambda f, x: f[:, :2]), table, "does not give the network's output"),
        (lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2), table, "runs 2 times"),
        (lambda: nn.Linear(32, 3), images, r"shape \(1, 3, 32, 3\) for a batch of 1"),
        (lambda: Then(lambda f, x: (f, x)), table, "returns a tuple"),
        (lambda: Cosine(4, 3), table, "Cosine, does not compute"),
        (with_idle_linear, table, "No nn.Linear layer of Identity runs"),
        (nn.Flatten, table, "Flatten has no nn.Linear"),
    ],
)
def test_refusals_name_what_was_found(build, batch, message):
    with pytest.raises(ValueError, match=message):
        cut_head(build(), batch(1))


def test_import_loads_nothing_heavier_than_torch():
    heavy = {"timm", "torchvision", "PIL", "sklearn", "transformers"}
    code = f"import sys, pyro_rfvi.networks; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def size(network):
    return sum(weight.numel() for weight in network.parameters())


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_are_torchvisions_but_for_the_stem(name):
    with torch.device("meta"):
        ours = {"resnet18": resnet18, "resnet50": resnet50}[name](10)
        theirs = torchvision.models.get_model(name, num_classes=10)
    theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()

    def convolutions(network):
        return [repr(layer) for layer in network.modules() if isinstance(layer, nn.Conv2d)]

    assert convolutions(ours) == convolutions(theirs)
    assert size(ours) == size(theirs)


def test_resnet20_has_twenty_layers_and_the_published_size():
    network = resnet20(10)
    assert sum(getattr(layer, "kernel_size", None) == (3, 3) for layer in network.modules()) == 19
    assert round(size(network) / 1e6, 2) == 0.27
    assert network[:-3](images(2)).shape == (2, 64, 8, 8)


@pytest.mark.parametrize("side", [4, 8, 15, 28])
def test_image_networks_take_other_sizes(side):
    x = torch.randn(2, 1, side, side)
    assert small_cnn(5, image_size=side)(x).shape == (2, 5)
    assert resnet18(5, in_channels=1, width=2)(x).shape == (2, 5)


def test_small_cnn_refuses_an_image_it_would_pool_away():
    with pytest.raises(ValueError, match="4 or more; got 3"):
        small_cnn(10, image_size=3)


def test_mlp_layers():
    assert [type(layer) for layer in mlp(4, 2, (8, 6), nn.GELU)] == [nn.Linear, nn.GELU] * 2 + [nn.Linear]
    assert size(mlp(13, 1)) == (13 + 1) * 50 + (50 + 1)
    assert size(mlp(4, 2, hidden=())) == (4 + 1) * 2


def test_from_timm_sizes_the_head_and_matches_its_input():
    network, preprocessing = from_timm("test_vit.r160_in1k", 7, pretrained=False)
    assert preprocessing.mean == timm.get_pretrained_cfg("test_vit.r160_in1k").mean
    assert network(torch.zeros(1, *preprocessing.input_size)).shape == (1, 7)


@pytest.mark.parametrize("num_outputs", [7, 1000])
def test_from_timm_keeps_pretrained_weights_but_never_the_head(num_outputs, tmp_path, monkeypatch):
    trained = timm.create_model("test_resnet")
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    from_file = partial(timm.create_model, pretrained_cfg_overlay={"file": str(tmp_path / "weights.pt")})
    monkeypatch.setattr(timm, "create_model", from_file)

    network, _ = from_timm("test_resnet", num_outputs)

    assert_close(network.layer1.state_dict(), trained.layer1.state_dict())
    assert not torch.equal(network.fc.weight, trained.fc.weight[:num_outputs])


@pytest.mark.parametrize("name", ["resnett18", "resnet18.a1_in1"])
def test_from_timm_suggests_names(name):
    with pytest.raises(ValueError, match=f"no model '{name}'. Similar names: resnet18"):
        from_timm(name, 3, pretrained=False)


def test_from_timm_refuses_no_outputs():
    with pytest.raises(ValueError, match="1 or more; got 0"):
        from_timm("resnet18", 0, pretrained=False)
