"""Compares extract_features.py with transformers on small local checkpoints. Each input has a unique label."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from absl.testing import flagsaver
from PIL import Image

import jaxlin

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="transformers is not installed"),
    pytest.mark.filterwarnings("default"),
]
LABELS = ["a", "b", "c"]
ENCODER_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CONFIG = ENCODER_CONFIG | {"image_size": 160, "patch_size": 32, "initializer_range": 0.2}
SIZE_OPTIONS = {"size": {"height": 160, "width": 160}}


@pytest.fixture
def transformers():
    import torch
    import transformers

    torch.manual_seed(0)
    with torch.no_grad():
        yield transformers


@pytest.fixture
def images():
    """Larger than the 128 pixels to which load_data shrinks images, and of different sizes."""
    rng = np.random.default_rng(0)
    images = []
    for index, label in enumerate(LABELS):
        images.append(Image.fromarray(rng.integers(0, 256, (170 + 9 * index, 200, 3), np.uint8)))
        Path("images", label).mkdir(parents=True)
        images[-1].save(f"images/{label}/0.png")
    return images


def save_checkpoint(network, preprocessor):
    network.save_pretrained("checkpoint")
    preprocessor.save_pretrained("checkpoint")
    return network.eval()


def run_extraction(**flags):
    """Returns the saved arrays, with rows in the order of LABELS."""
    from experiments import extract_features

    extract_features.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(model="checkpoint", **flags):
        extract_features.extract_features()
    with np.load("features.npz") as arrays:
        return {name.removesuffix("_train"): arrays[name][np.argsort(arrays["y_train"])] for name in arrays}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=2e-3, atol=2e-3)


def test_classifier_checkpoint_uses_class_tokens_without_random_pooler(transformers, images):
    processor = transformers.ViTImageProcessor(image_mean=[0.3] * 3, image_std=[0.4] * 3, **SIZE_OPTIONS)
    network = save_checkpoint(
        transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG)), processor
    )
    expected = network.vit(**processor(images=images, return_tensors="pt"), output_hidden_states=True)
    layers = run_extraction(data="images")
    assert_close(layers["layer1"], expected.hidden_states[1][:, 0])
    assert_close(layers["x"], expected.last_hidden_state[:, 0])
    assert list(jaxlin.load_data("features.npz").layers) == ["layer0", "layer1", "layer2", "x"]


def test_clip_output_matches_image_embedding(transformers, images):
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 160}, crop_size=SIZE_OPTIONS["size"])
    config = transformers.CLIPConfig(text_config=ENCODER_CONFIG, vision_config=VISION_CONFIG, projection_dim=8)
    network = save_checkpoint(transformers.CLIPModel(config), processor)
    expected = network.get_image_features(**processor(images=images, return_tensors="pt")).pooler_output
    assert_close(run_extraction(data="images")["x"], expected)
    inputs = processor(images=images, return_tensors="pt", size={"shortest_edge": 64}, crop_size=64)
    expected = network.get_image_features(**inputs, interpolate_pos_encoding=True).pooler_output
    assert_close(run_extraction(data="images", size=64)["x"], expected)


def test_checkpoint_with_missing_encoder_weights_is_rejected(transformers, images):
    save_checkpoint(
        transformers.ViTModel(transformers.ViTConfig(**VISION_CONFIG)), transformers.ViTImageProcessor(**SIZE_OPTIONS)
    )
    transformers.ViTConfig(**VISION_CONFIG | {"num_hidden_layers": 3}).save_pretrained("checkpoint")
    with pytest.raises(jaxlin.InputError, match="would be random"):
        run_extraction(data="images")


def test_left_padding_tokenizer_matches_unbatched_features(transformers):
    import tokenizers
    import torch

    texts = ["good", "not very very good", "very good"]
    Path("texts.csv").write_text("label,text\n" + "".join(map("{},{}\n".format, LABELS, texts)))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0, "good": 1, "very": 2, "not": 3}, "<eos>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", padding_side="left")
    config = transformers.GPT2Config(vocab_size=4, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    network = save_checkpoint(transformers.GPT2Model(config), tokenizer)
    states = [network(tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state for text in texts]
    assert_close(
        run_extraction(data="texts.csv", text="text")["x"][:, -1], torch.cat([state.mean(1) for state in states])
    )
