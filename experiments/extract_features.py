"""Saves every layer of a pretrained model on some images or texts, for `jaxlin probe --data=features.npz`.

The checkpoint's image processor or tokenizer prepares the original inputs. A layer is the class token of a vision
transformer that has one, and otherwise the mean over tokens or positions.
It needs `pip install torch torchvision transformers`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from absl import app, flags, logging

import jaxlin
from jaxlin.experiment import atomic, read_inputs

if TYPE_CHECKING:
    import torch
    import transformers

BATCH_SIZE = 64
MAX_TOKENS = 512
UNUSED_PARAMETERS = ("pooler", "mask_token", "num_batches_tracked")  # A checkpoint may lack these.
CLASS_TOKEN_PARAMETERS = ("cls_token", "class_embedding")

type Layers = dict[str, np.ndarray]
type Extractor = Callable[[list[Any]], Layers]  # Takes a batch of texts or of image decoders.

FLAGS = flags.FLAGS
flags.DEFINE_string("data", "cifar10", "Images, as jaxlin's --data takes them; with --text, texts.")
flags.DEFINE_string("test_data", None, "The test rows; by default the data's own.")
flags.DEFINE_string("text", None, "The column of texts. For a format without columns, any name.")
flags.DEFINE_string("label", None, "The label column; by default as jaxlin finds it.")
flags.DEFINE_string("model", None, "A Hugging Face model: microsoft/resnet-50, or for texts distilbert/distilgpt2.")
flags.DEFINE_integer("size", None, "The side of the model's input images; by default the checkpoint's.", lower_bound=1)
flags.DEFINE_integer("rows", None, "Use at most this many rows of each split.", lower_bound=1)
flags.DEFINE_string("output", "features.npz", "The file to write.")


def load_network(name: str) -> tuple[transformers.PreTrainedModel, bool]:
    """Returns the network, and whether the checkpoint has the weights of any pooler that the network has."""
    import torch
    import transformers

    network, loading_info = transformers.AutoModel.from_pretrained(
        name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
    )
    missing_keys = sorted(loading_info["missing_keys"])
    if required_keys := [key for key in missing_keys if not any(substring in key for substring in UNUSED_PARAMETERS)]:
        raise jaxlin.InputError(f"{name} lacks weights, which would be random: {', '.join(required_keys[:3])}")
    return network.eval(), not any("pooler" in key for key in missing_keys)


def compute_size_options(
    processor: transformers.BaseImageProcessor, image_size: int | None
) -> dict[str, dict[str, int]]:
    """Returns the processor's sizes, scaled so that its output is `image_size` pixels wide."""
    if image_size is None:
        return {}
    names = ("size", "crop_size") if getattr(processor, "do_center_crop", False) else ("size",)
    sizes = {name: {key: value for key, value in dict(getattr(processor, name)).items() if value} for name in names}
    factor = image_size / min(sizes[names[-1]].values())
    return {name: {key: round(value * factor) for key, value in size.items()} for name, size in sizes.items()}


def create_image_extractor(name: str, image_size: int | None) -> Extractor:
    """The extractor returns each hidden layer, and the model's image embedding as `x`."""
    import torch
    import transformers

    network, has_pooler = load_network(name)
    encoder = getattr(network, "vision_model", network)
    project = getattr(network, "visual_projection", torch.nn.Identity())
    if hasattr(encoder.config, "mask_ratio"):  # A masked autoencoder would drop random patches.
        encoder.config.mask_ratio = 0
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    preprocess = functools.partial(
        processor, return_tensors="pt", input_data_format="channels_last", **compute_size_options(processor, image_size)
    )
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(encoder.forward).parameters
    options = {"interpolate_pos_encoding": True} if image_size and can_interpolate else {}
    has_class_token = any(substring in key for key in encoder.state_dict() for substring in CLASS_TOKEN_PARAMETERS)

    def pool_state(state: torch.Tensor) -> torch.Tensor:
        if state.ndim == 4:
            return state.mean((2, 3))
        return state[:, 0] if has_class_token else state.mean(1)

    def extract_layers(decoders: list[Callable[[], np.ndarray]]) -> Layers:
        inputs = preprocess(images=[np.array(decode()) for decode in decoders])
        output = encoder(**inputs, output_hidden_states=True, **options)
        pooled = getattr(output, "pooler_output", None) if has_pooler else None
        embedding = pool_state(output.last_hidden_state) if pooled is None else project(pooled.flatten(1))
        layers = {f"layer{index}": pool_state(state) for index, state in enumerate(output.hidden_states)}
        return {key: layer.numpy().copy() for key, layer in (layers | {"x": embedding}).items()}

    return extract_layers


def create_text_extractor(name: str) -> Extractor:
    """The extractor returns the token mean of every layer as `x`, shape [rows, layers, width]."""
    import torch
    import transformers

    network, _ = load_network(name)
    encoder = network.get_encoder() if network.config.is_encoder_decoder else getattr(network, "text_model", network)
    # Padding on the left would shift the positions of a text's tokens by the length of the batch's longest text.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    max_length = min(
        MAX_TOKENS, tokenizer.model_max_length, getattr(encoder.config, "max_position_embeddings", MAX_TOKENS)
    )

    def extract_layers(texts: list[str]) -> Layers:
        texts = [text or " " for text in texts]  # A batch must have a token.
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        states = torch.stack(encoder(**tokens, output_hidden_states=True).hidden_states, 1)
        is_token = tokens["attention_mask"][:, None, :, None]
        return {"x": ((states * is_token).sum(2) / is_token.sum(2).clamp(min=1)).numpy()}

    return extract_layers


def extract_split(extract_layers: Extractor, inputs: Sequence[Any], labels: np.ndarray) -> Layers:
    """Returns the layers and `y` of a random sample of up to --rows rows."""
    row_indices = np.random.default_rng(0).permutation(len(inputs))[: FLAGS.rows]
    # Texts of similar lengths need little padding.
    order = np.argsort([len(inputs[row]) for row in row_indices] if FLAGS.text else row_indices, kind="stable")
    batches = np.array_split(row_indices[order], len(row_indices) // BATCH_SIZE + 1)
    outputs = [extract_layers([inputs[row] for row in batch]) for batch in batches]
    layers = {key: np.concatenate([output[key] for output in outputs])[np.argsort(order)] for key in outputs[0]}
    return layers | {"y": labels[row_indices].astype(str) if labels.dtype == object else labels[row_indices]}


def compress_image_layers(splits: dict[str, Layers]) -> None:
    """Drops a last layer that equals `x`, and stores in float16 the layers whose values fit its range."""
    training = splits["train"]
    layer_keys = [key for key in training if key not in ("x", "y")]
    last_layer = training[layer_keys[-1]]
    embedding = training["x"]
    is_duplicate = last_layer.shape == embedding.shape and np.allclose(last_layer, embedding, rtol=1e-3, atol=1e-4)
    for layers in splits.values():
        for key in (*layer_keys, "x"):
            if np.abs(layers[key]).max() < np.finfo(np.float16).max:
                layers[key] = layers[key].astype(np.float16)
        if is_duplicate:
            del layers[layer_keys[-1]]


def extract_features() -> None:
    import torch

    splits = read_inputs(FLAGS.data, FLAGS.text, FLAGS.label)
    if FLAGS.test_data:
        test_splits = read_inputs(FLAGS.test_data, FLAGS.text, splits["train"].label_column)
        splits["test"] = test_splits.get("test", test_splits["train"])
    torch.set_grad_enabled(False)
    if FLAGS.text:
        extract_layers = create_text_extractor(FLAGS.model or "distilbert/distilgpt2")
    else:
        extract_layers = create_image_extractor(FLAGS.model or "microsoft/resnet-50", FLAGS.size)
    features = {
        split: extract_split(extract_layers, raw_split.inputs, np.asarray(raw_split.labels))
        for split, raw_split in splits.items()
    }
    if not FLAGS.text:
        compress_image_layers(features)
    arrays: dict[str, Any] = {
        f"{key}_{split}": array for split, layers in features.items() for key, array in layers.items()
    }
    with atomic(FLAGS.output) as file:
        np.savez(file, allow_pickle=False, **arrays)


def main(arguments: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # absl would show each of a download's requests.
    if arguments[1:]:
        raise app.UsageError(f"stray argument {arguments[1]!r}: write flags as --name=value", exitcode=2)
    try:
        extract_features()
    except jaxlin.InputError as error:
        raise app.UsageError(str(error), exitcode=2) from None


if __name__ == "__main__":
    app.run(main)
