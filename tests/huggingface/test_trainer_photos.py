"""The Trainer on a folder of photos: what the model gets as its pixel_values."""

# ruff: noqa: E402

import pytest
import torch
from PIL import Image

transformers = pytest.importorskip("transformers", exc_type=ImportError)  # the lowest versions do not suffice for it

import shardmix
from shardmix.huggingface import Trainer

COLOURS = {"cat": (255, 0, 51), "dog": (0, 102, 255)}
SIZES = {"cat": (16, 32), "dog": (32, 16)}  # width and height
HALF = {"mean": 0.5, "std": 0.5}


def trainer_of(tmp_path, settings=None, **options):
    for name, colour in COLOURS.items():
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", SIZES[name], colour).save(tmp_path / "pets" / name / "0.png")
    pets = shardmix.Subset(str(tmp_path / "pets"), format="folder")
    settings = {"resize": 16, "fields": {"pixel_values": "file", "labels": "label"}} | (settings or {})
    mix = shardmix.Mixer({"pets": pets}, 2, stop="once", **settings)
    config = transformers.ViTConfig(
        hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4, image_size=16
    )
    model = transformers.ViTForImageClassification(config)
    args = transformers.TrainingArguments(
        str(tmp_path / "out"), max_steps=1, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    return Trainer(model, args, train_dataset=mix, eval_dataset=mix, **options)


def normalized(label):
    return torch.tensor(list(COLOURS.values())[label]).view(3, 1, 1) / 127.5 - 1


@pytest.mark.parametrize("collator", [None, torch.utils.data.default_collate])
def test_the_model_gets_normalized_photos_in_training_and_evaluation(tmp_path, collator):
    trainer = trainer_of(tmp_path, normalize=HALF, data_collator=collator)
    seen = []
    trainer.model.register_forward_pre_hook(lambda _, args, inputs: seen.append(inputs), with_kwargs=True)
    trainer.train()
    trainer.evaluate()
    assert len(seen) == 2
    for inputs in seen:
        expected = torch.stack([normalized(label) for label in inputs["labels"]])
        torch.testing.assert_close(inputs["pixel_values"], expected.expand(2, 3, 16, 16))


def test_padding_is_zero_and_its_sizes_do_not_reach_the_model(tmp_path):
    trainer = trainer_of(tmp_path, {"resize": {"short": 16}, "pad": True}, normalize=HALF)
    [inputs] = trainer.get_train_dataloader()
    assert inputs.keys() == {"pixel_values", "labels"}
    for pixels, label in zip(inputs["pixel_values"], inputs["labels"]):
        width, height = list(SIZES.values())[label]
        expected = torch.zeros(3, 32, 32)
        expected[:, :height, :width] = normalized(label)
        torch.testing.assert_close(pixels, expected)


def test_bytes_are_refused_as_pixel_values(tmp_path):
    with pytest.raises(shardmix.ConfigError, match=r"pixel_values as bytes.*normalize="):
        trainer_of(tmp_path).train()


def test_bytes_pass_if_normalizing_is_turned_off(tmp_path):
    [inputs] = trainer_of(tmp_path, normalize=False).get_train_dataloader()
    assert inputs["pixel_values"].dtype == torch.uint8
