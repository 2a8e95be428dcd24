"""Take a tiny language model through its whole life, on data that this script makes.

It is pretrained on token files and text, annealed on facts, trained on longer rows, and then taught to chat.
Start it again to resume, on any number of processes.

python examples/language_model.py runs/life
torchrun --nproc-per-node 2 examples/language_model.py runs/life
"""

import argparse
import json
from pathlib import Path

import torch
from accelerate import PartialState
from language_model_data import ANSWERS, END_OF_TURN, write_data
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments

import shardmix
from shardmix.huggingface import Trainer

SHORT_ROW, LONG_ROW = 64, 256
TOKENS_IN_BATCH = 1024


def text_subsets(data: Path, stories: float, books: float, facts: float) -> dict[str, shardmix.Subset]:
    return {
        # Megatron's files are read in place, and cut into rows as Megatron does it.
        "stories": shardmix.Subset(f"{data}/stories/*.idx", weight=stories, pack={"fit": "cut"}),
        # A book that does not fit a short row stays unused, and so comes whole in a long one.
        "books": shardmix.Subset(f"{data}/books/*.parquet", weight=books, pack={"too_long": "drop"}),
        "facts": shardmix.Subset(f"{data}/facts/*.jsonl", weight=facts, max_passes=4),
    }


def pretraining_mix(data: Path, tokens: int) -> shardmix.Mixer:
    """Short rows. The last fifth of the run is an anneal, which moves towards the facts."""
    return shardmix.Mixer(
        text_subsets(data, stories=75, books=20, facts=5),
        batch_size=TOKENS_IN_BATCH // SHORT_ROW,
        pack={"length": SHORT_ROW, "tokenizer": f"{data}/tokenizer"},
        stop={"tokens": tokens},
        schedule=[{"tokens": tokens * 8 // 10, "ramp": tokens // 10, "weights": {"facts": "50%"}}],
    )


def long_mix(data: Path, tokens: int, used: Path) -> shardmix.Mixer:
    """Longer rows, of the documents that pretraining has not used. Tokens and passes count on from there."""
    return shardmix.Mixer(
        text_subsets(data, stories=20, books=70, facts=10),
        batch_size=TOKENS_IN_BATCH // LONG_ROW,
        pack={"length": LONG_ROW, "tokenizer": f"{data}/tokenizer"},
        stop={"tokens": tokens + tokens // 4},
        after=used,
    )


def chat_mix(data: Path, tokens: int) -> shardmix.Mixer:
    """Chats in the tokenizer's own template. Only the assistant's turns are trained on."""
    return shardmix.Mixer(
        {"chats": f"{data}/chats/*.jsonl"},
        batch_size=TOKENS_IN_BATCH // SHORT_ROW,
        pack={"length": SHORT_ROW, "tokenizer": f"{data}/tokenizer", "chat": "messages"},
        stop={"tokens": tokens // 4},
    )


def train(model: LlamaForCausalLM, mix: shardmix.Mixer, folder: Path, learning_rate: float) -> Trainer:
    """Train until the mix stops. That also decides the schedule of the learning rate."""
    arguments = TrainingArguments(
        str(folder),
        learning_rate=learning_rate,
        logging_steps=0.1,  # parts of the run
        save_steps=0.5,
        report_to=[],
        use_cpu=not torch.cuda.is_available(),  # or processes without a GPU would not work together
    )
    trainer = Trainer(model, arguments, train_dataset=mix)
    if trainer.is_world_process_zero():
        print(mix.plan())
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    trainer.accelerator.wait_for_everyone()
    return trainer


def save_used(trainer: Trainer, path: Path) -> None:
    """Write down which documents the run had used at its last checkpoint."""
    checkpoint = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    loader = shardmix.Loader(trainer.train_dataset)
    loader.load_state_dict(json.loads((checkpoint / "shardmix_state.json").read_text()))
    loader.save_used(path)


def whole_life(folder: Path, tokens: int) -> dict[str, Trainer]:
    """Run each phase that is not finished yet. `tokens` are those of the pretraining."""
    data = folder / "data"
    with PartialState(cpu=not torch.cuda.is_available()).main_process_first():
        if not (data / "tokenizer").exists():
            write_data(data, tokens)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    vocabulary = len(AutoTokenizer.from_pretrained(data / "tokenizer"))
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, max_position_embeddings=LONG_ROW, **sizes))

    pretraining = train(model, pretraining_mix(data, tokens), folder / "pretraining", 1e-2)
    used = folder / "pretraining.used"
    if not used.exists():  # the checkpoints of the next phase go only with this very file
        save_used(pretraining, used)
    long_rows = train(model, long_mix(data, tokens, used), folder / "long", 2e-3)
    chat = train(model, chat_mix(data, tokens), folder / "chat", 5e-3)
    return {"pretraining": pretraining, "long": long_rows, "chat": chat}


def reply(model: LlamaForCausalLM, tokenizer: AutoTokenizer, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    ids = prompt["input_ids"].to(model.device)
    end = tokenizer.convert_tokens_to_ids(END_OF_TURN)
    [generated] = model.generate(ids, max_new_tokens=12, eos_token_id=end, pad_token_id=end)
    return tokenizer.decode(generated[ids.shape[1] :], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data and the checkpoints go")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the length of the pretraining")
    options = parser.parse_args()
    trainer = whole_life(options.folder, options.tokens)["chat"]
    if trainer.is_world_process_zero():
        tokenizer = AutoTokenizer.from_pretrained(options.folder / "data/tokenizer")
        replies = {question: reply(trainer.model, tokenizer, question) for question in ANSWERS}
        for question in list(ANSWERS)[:3]:
            print(f"user: {question}\nassistant: {replies[question]}")
        print(f"{sum(replies[question] == answer for question, answer in ANSWERS.items())} of {len(ANSWERS)} are right")


if __name__ == "__main__":
    main()
