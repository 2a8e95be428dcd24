"""Train a tiny GPT-2 on packed Parquet and JSON Lines. Start it again to resume, on any number of processes.

python examples/packed_gpt2.py "web/*.parquet" "books/*.jsonl.zst" runs/gpt2
torchrun --nproc-per-node 2 examples/packed_gpt2.py "web/*.parquet" "books/*.jsonl.zst" runs/gpt2
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, TrainingArguments

import shardmix
from shardmix.huggingface import Trainer


def tiny_gpt2(vocabulary: int, length: int) -> GPT2LMHeadModel:
    sizes = {"vocab_size": vocabulary, "n_positions": length, "n_embd": 64, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))


def train(web: str, books: str, folder: Path, tokenizer_name: str, length: int, steps: int) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    mix = shardmix.Mixer(
        {"web": shardmix.Subset(web, weight="70%"), "books": shardmix.Subset(books, weight="30%")},
        batch_size=4,
        pack={"length": length, "field": "text", "tokenizer": tokenizer},
        stop="never",
    )
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        learning_rate=3e-3,
        logging_steps=5,
        save_steps=50,
        dataloader_num_workers=1,
        use_cpu=not torch.cuda.is_available(),  # or processes without a GPU would not work together
    )
    trainer = Trainer(tiny_gpt2(len(tokenizer), length), arguments, train_dataset=mix)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("web", help="Parquet files with a column named text")
    parser.add_argument("books", help="JSON Lines files with a key named text")
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--tokenizer", dest="tokenizer_name", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=256, help="the tokens in a row")
    parser.add_argument("--steps", type=int, default=100)
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
