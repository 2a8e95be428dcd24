"""Chats as they are stored, and packed chats together with the rest of a mix."""

import itertools
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.catalog.selecting.values import engine
from tests.support.chats import (
    CHATML,
    GEMMA,
    by_transformers,
    chat_mix,
    documents_in,
    exchange,
    in_stored_order,
    marked,
    plain,
    random_chat,
    texts_in,
    tokenizer,
    turn,
)
from tests.support.data import ROOT, index, write_config, write_subset
from tests.support.resume import global_epoch, loaders, steps
from tests.support.rows import write_file, write_rows

PACK = {"length": 256, "tokenizer": tokenizer()}
CHAT = {"chat": "messages", "template": plain(CHATML)}
PAIR = {"chat": ["prompt", "completion"]}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def schema(name, key):
    return {"type": "function", "function": {"name": name, "parameters": {key: {"type": "string"}}}}


def with_tools(name, key):
    messages = [turn("user", "why"), turn("assistant", "", tool_calls=[call(name, **{key: "x"})]), turn("tool", "3")]
    return {"messages": [*messages, turn("assistant", "yes")], "tools": [schema(name, key)]}


ROWS = [
    with_tools("f", "city"),
    with_tools("g", "day"),
    {"messages": [turn("system", "no"), *exchange("why", "größe 🙂")], "tools": None},
]


def expected(rows=ROWS):
    return [by_transformers(CHATML, row["messages"], tools=row["tools"]) for row in rows]


def as_openai(row):
    """Arguments are JSON texts, and a call has no content."""
    row = json.loads(json.dumps(row))
    for message in row["messages"]:
        for made in message.get("tool_calls", ()):
            made["function"]["arguments"] = json.dumps(made["function"]["arguments"], separators=(",", ":"))
            message["content"] = None
    return row | {"tools": json.dumps(row["tools"] or [])}


def as_sharegpt(row):
    names = {"user": "human", "assistant": "gpt", "tool": "observation"}
    stored = {"messages": [], "system": "", "tools": json.dumps([tool["function"] for tool in row["tools"] or []])}
    for message in row["messages"]:
        if message["role"] == "system":
            stored["system"] = message["content"]
        elif "tool_calls" in message:
            stored["messages"].append(
                {"from": "function_call", "value": json.dumps(message["tool_calls"][0]["function"])}
            )
        else:
            stored["messages"].append({"from": names[message["role"]], "value": message["content"]})
    return stored


def as_parts(row):
    def parts(text):
        return [{"type": "text", "text": part, "image": None} for part in (text[:1], text[1:]) if part]

    return row | {"messages": [message | {"content": parts(message["content"])} for message in row["messages"]]}


def as_lists(row):
    keys = ("role", "content", "tool_calls")
    return row | {"messages": {key: [message.get(key) for message in row["messages"]] for key in keys}}


FORMS = {
    "as given": dict,
    "OpenAI": as_openai,
    "ShareGPT": as_sharegpt,
    "parts": as_parts,
    "struct of lists": as_lists,
    "JSON": lambda row: {name: json.dumps(value) for name, value in row.items()},
    "list of JSON": lambda row: {name: list(map(json.dumps, value or [])) for name, value in row.items()},
}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "exported", "tar"])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_save_a_chat_gives_the_same_tokens(form, kind, tmp_path):
    rows = list(map(FORMS[form], ROWS))
    if kind == "tar":
        shards = write_subset(tmp_path, "a", [3], lambda key, n: {"json": json.dumps(rows[n]).encode()})
    elif kind == "arrow":
        shards = str(tmp_path / "a.arrow")
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(shards, table.schema) as writer:
            writer.write_table(table)
    elif kind == "exported":  # with the nulls that its structs had
        shards = write_file(tmp_path / "a.jsonl", pa.Table.from_pylist(rows).to_pylist())
    else:
        shards = write_file(tmp_path / f"a.{kind}", rows)
    assert in_stored_order(chat_mix(shards)) == expected()


@pytest.mark.parametrize("settings", [{}, {"transform": dict}, {"transform": dict, "decode": True}], ids=range(3))
@pytest.mark.parametrize(
    ("files", "pack", "subset"),
    [
        (lambda row: {"json": row}, {"chat": "json.messages"}, {}),
        (lambda row: {"json": {"conversations": row["messages"], "tools": row["tools"]}}, {"chat": "json"}, {}),
        (lambda row: {"messages.json": row["messages"], "tools.json": row["tools"]}, {}, {}),
        (lambda row: {"chat.json": row}, {}, {"fields": {"messages": "chat.json"}}),
    ],
    ids=range(4),
)
def test_chats_in_the_files_of_a_tar(files, pack, subset, settings, tmp_path):
    def fields(key, number):
        return {name: json.dumps(value).encode() for name, value in files(ROWS[number]).items()}

    shards = write_subset(tmp_path, "a", [3], fields)
    assert in_stored_order(chat_mix(shards, pack=pack, subset=subset, **settings)) == expected()


def test_chats_in_a_join_in_a_struct_and_in_maps(tmp_path):
    keyed = [{"id": str(number), **row} for number, row in enumerate(ROWS)]
    join = {"more": {"shards": write_file(tmp_path / "more.parquet", keyed), "key": "id"}}
    shards = write_file(tmp_path / "a.jsonl", [{"id": row["id"]} for row in keyed])
    subset = {"key": "id", "join": join}
    assert in_stored_order(chat_mix(shards, pack={"chat": "more.messages"}, subset=subset)) == expected()
    with pytest.raises(shardmix.ConfigError, match="tools decides a document's length"):
        chat_mix(shards, subset=subset | {"fields": {"messages": "messages", "tools": "more.tools"}})

    shards = write_file(tmp_path / "struct.parquet", [{"data": row} for row in ROWS])
    assert in_stored_order(chat_mix(shards, pack={"chat": "data.messages"})) == expected()

    maps = [[list(message.items()) for message in ROWS[2]["messages"]]]
    table = pa.table({"messages": pa.array(maps, pa.list_(pa.map_(pa.string(), pa.string())))})
    pq.write_table(table, tmp_path / "maps.parquet")
    assert in_stored_order(chat_mix(str(tmp_path / "maps.parquet"), subset={"fields": ["messages"]})) == expected()[2:]


def test_the_public_chats_with_unusual_roles():
    path = ROOT.parent / "shared" / "formats" / "modalities" / "lorem_ipsum_instruct.jsonl"
    if not path.exists():
        pytest.skip("the public files are absent")
    with pytest.raises(shardmix.DataError, match="human_1"):
        chat_mix(str(path))
    found = in_stored_order(chat_mix(str(path), pack={"length": 2048, "roles": {"human_1": "user", "human_2": "user"}}))
    stored = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    renamed = [[turn("assistant" if m["role"] == "gpt" else "user", m["content"]) for m in chat] for chat in stored]
    assert found == [by_transformers(CHATML, chat) for chat in renamed]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "why"}, r"it is a text.*\[prompt, completion\]"),
        ({"messages": 3}, "is no list of messages"),
        ({"messages": ["why", "yes"]}, "a message is a text, but not JSON"),
        ({"messages": [None]}, "a message has the type NoneType"),
        ({"messages": [{"speaker": "a", "text": "b"}]}, "neither role and content nor from and value, but speaker"),
        ({"messages": exchange("why", None)}, "'assistant' has no content"),
        ({"messages": exchange("why", 3)}, "neither a text nor a list of parts"),
        ({"messages": exchange([{"type": "image"}], "yes")}, "a part of the type 'image'"),
        ({"messages": exchange("why", "\ud83d")}, "half of a character"),
        ({"messages": exchange("why", "yes"), "tools": "[{"}, "tools is a text, but not JSON"),
        ({"messages": [turn("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}])]}, "arguments of 'f'"),
        ({"messages": ROWS[2]["messages"], "system": "yes"}, "differs from the system beside it"),
        ({"messages": exchange("why", "yes"), "chat_template_kwargs": {"messages": []}}, "must not set messages"),
    ],
    ids=range(13),
)
def test_a_faulty_chat_is_named(row, message, tmp_path):
    with pytest.raises(shardmix.DataError, match=f"subset 'sft'.*a.jsonl.*sample '.*1'.*{message}"):
        chat_mix(write_file(tmp_path / "a.jsonl", [ROWS[0], row]))


@pytest.mark.parametrize("kind", ["parquet", "tar", "files"])
def test_prompts_and_completions_as_texts_need_no_template(kind, tmp_path):
    rows = [{"prompt": "why:", "completion": " yes"}, {"prompt": '[{"role": 1}]', "completion": "{no}</s>"}]
    if kind == "parquet":
        shards = write_file(tmp_path / "a.parquet", rows)
    elif kind == "tar":
        shards = write_subset(tmp_path, "a", [2], lambda key, n: {"json": json.dumps(rows[n]).encode()})
    else:
        shards = write_subset(tmp_path, "a", [2], lambda key, n: {f"{k}.txt": v.encode() for k, v in rows[n].items()})
    pack = PAIR | {"template": None}
    assert texts_in(chat_mix(shards, pack=pack)) == ["why:[[ yes</s>]]", '[{"role": 1}][[{no}</s>]]']
    assert texts_in(chat_mix(shards, pack=pack | {"loss_on": "all"}))[0] == "why[[: yes</s>]]"


def test_only_the_completion_of_a_list_of_messages_is_trained_on(tmp_path):
    row = {"prompt": exchange("why", "yes", "no"), "chosen": [turn("assistant", "and")], "system": "says"}
    shards = write_file(tmp_path / "a.parquet", [row])
    [text] = texts_in(chat_mix(shards, GEMMA.replace("bos_token", "''"), pack={"chat": ["prompt", "chosen"]}))
    assert "says\n\nwhy" in text and text.count("[[") == 1 and text.endswith("model\n[[and<end_of_turn>\n]]")
    with pytest.raises(shardmix.DataError, match="lacks its completion, 'completion'"):
        chat_mix(shards, pack=PAIR)
    with pytest.raises(shardmix.DataError, match="one of its prompt and its completion is a text"):
        chat_mix(shards, pack={"chat": ["system", "chosen"]})


def test_the_stored_masks_of_trl_are_used_unless_they_have_no_target(tmp_path):
    ids, labels = by_transformers(CHATML, exchange("why", "yes", "no", "and"))
    row = {"input_ids": ids, "assistant_masks": [int(label != -100) for label in labels]}
    mix = shardmix.Mixer({"a": write_file(tmp_path / "a.parquet", [row])}, pack=PACK, stop="once")
    assert in_stored_order(mix) == [(ids, labels)]
    shards = write_file(tmp_path / "b.parquet", [row, row | {"assistant_masks": [0] * len(ids)}])
    with pytest.raises(shardmix.DataError, match=r"assistant_masks beside it has no 1.*generation tags"):
        shardmix.Mixer({"a": shards}, pack=PACK)


LONG = "yes no " * 200


def test_chats_without_a_target_are_counted_and_left_out(tmp_path):
    stored = [exchange("why", "yes"), exchange("why"), [], exchange(LONG, "yes"), exchange("why", LONG)]
    shards = write_file(tmp_path / "a.parquet", [{"messages": chat} for chat in stored])
    for length, lost, truncated in [(128, 3, 1), (1024, 2, 0)]:  # so the cached counts depend on the length
        with pytest.warns(shardmix.ShardmixWarning, match=f"{lost} of 5 chats are left out, since they have no target"):
            mix = chat_mix(shards, pack={"length": length, "too_long": "truncate"})
        [row] = mix.plan()["subsets"]
        assert (row["documents"], row["no_target"], row["truncated"]) == (5 - lost, lost, truncated)
        assert "no target" in repr(mix.plan())
        kept = [stored[0], stored[4]] if truncated else [stored[0], *stored[3:]]
        whole = [by_transformers(CHATML, chat) for chat in kept]
        assert in_stored_order(mix) == [(ids[:length], labels[:length]) for ids, labels in whole]
    with pytest.raises(shardmix.ConfigError, match="none of its 1 samples has a target"):
        chat_mix(write_file(tmp_path / "b.parquet", [{"messages": exchange("why")}]))


def test_truncating_keeps_a_chat_only_if_its_first_target_is_in_the_row(tmp_path):
    ids, labels = by_transformers(CHATML, exchange("why", "yes"))
    first = next(position for position, label in enumerate(labels) if label != -100)
    shards = write_file(tmp_path / "a.jsonl", [{"messages": exchange("why", "yes")}])
    [(_, kept)] = in_stored_order(chat_mix(shards, pack={"length": first + 1}, too_long="truncate"))
    assert kept == [-100] * first + [ids[first]]
    with pytest.raises(shardmix.ConfigError, match="has a target"):
        chat_mix(shards, pack={"length": first}, too_long="truncate")


@pytest.mark.parametrize("of_mix", [{}, {"too_long": "split"}, {"fit": "cut"}], ids=range(3))
def test_a_chat_is_never_split_even_beside_texts_that_are(of_mix, tmp_path):
    rows = [{"messages": exchange("why", LONG), "text": LONG}, {"messages": exchange("why", "yes"), "text": "no"}]
    shards = write_file(tmp_path / "a.parquet", rows)

    expected_short, _ = by_transformers(CHATML, rows[1]["messages"])

    def mix(**pack):
        return shardmix.Mixer({"web": shards, "sft": {"shards": shards, "pack": CHAT | pack}}, pack=PACK | of_mix)

    with pytest.raises(shardmix.DataError, match=r"subset 'sft'.*above pack.length"):
        mix()
    with pytest.warns(shardmix.ShardmixWarning, match="too_long: drop"):
        dropping = mix(too_long="drop")
    sft, web = dropping.plan()["subsets"]
    rows = [row for row in dropping.samples() if row["__subset__"] == "sft"]
    assert {int((row["sequence_ids"] == 0).sum()) for row in rows} == {len(expected_short)}
    assert (web["documents"], web["dropped"], sft["documents"], sft["dropped"]) == (2, 0, 1, 1)


@pytest.mark.parametrize(
    ("settings", "of_subset", "message"),
    [
        ({"pack": PACK}, CHAT | {"too_long": "split"}, "subsets.a.pack: too_long: split cannot go with chat"),
        ({"pack": PACK}, CHAT | {"fit": "cut"}, "subsets.a.pack: fit: cut cannot go with chat"),
        ({"pack": PACK | CHAT, "too_long": "split"}, None, "too_long: split cannot go with chat"),
        ({"pack": PACK | {"loss_on": "last"}}, None, "pack.loss_on needs pack.chat"),
        ({"pack": PACK}, {"template": "{{ 1 }}"}, "subsets.a.pack.template needs pack.chat"),
        ({"pack": PACK | CHAT | {"field": "text"}}, None, "Set only one"),
        ({"pack": 8}, {"chat": "messages"}, "pack.chat needs a pack.tokenizer"),
        ({"pack": {"length": 8, "tokenizer": list}}, CHAT, "pack.chat needs a pack.tokenizer"),
        ({"pack": {"length": 8, "by": "n"}}, CHAT, "cannot go with chat"),
        ({"pack": PACK | CHAT, "raw_lengths": True}, None, "raw_lengths cannot go with pack.chat"),
        ({"pack": PACK}, {"chat": True}, "name a field"),
        ({"pack": PACK}, CHAT | {"loss_on": "user"}, "'assistant', 'last' or 'all'"),
    ],
    ids=range(12),
)
def test_settings_that_cannot_go_with_chats(settings, of_subset, message):
    with pytest.raises(shardmix.ConfigError, match=message):
        shardmix.Mixer({"a": {"shards": "a.jsonl", "pack": of_subset}}, **settings)


def test_a_field_of_chats_that_is_not_named_or_misspelt(tmp_path):
    shards = write_file(tmp_path / "a.parquet", [{"messages": exchange("why", "yes"), "input_ids": [1, 2]}])
    with pytest.raises(shardmix.ConfigError, match=r"mesages.*messages.*pack.chat"):
        chat_mix(shards, pack={"chat": "mesages"})
    with pytest.raises(shardmix.DataError, match=r"name it in pack.chat"):
        shardmix.Mixer({"a": shards}, pack=PACK | {"field": "messages"})


def chat_row(key, number):
    return {"id": key, "messages": random_chat(number), "text": "yes no " * number, "even": number % 2 == 0}


def test_counts_depend_on_the_template_and_come_from_the_index(tmp_path, monkeypatch):
    shards = write_rows(tmp_path, "a", [20], "jsonl", chat_row)
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    pack = {"chat": "messages", "tokenizer": "tokenizer.json", "template": "mine.jinja"}
    config = write_config(tmp_path / "mix.yaml", subsets={"a": {"shards": shards, "pack": pack}}, pack=512, stop="once")
    states = []
    for template in (CHATML, CHATML.replace("Be kind.", "Be kind and brief.")):
        (tmp_path / "mine.jinja").write_text(plain(template))
        index(config)
        with monkeypatch.context() as patch:
            patch.setattr(engine, "gather", None)
            loader = shardmix.Loader(shardmix.Mixer.from_config(config))
            states.append(loader.state_dict())
            assert in_stored_order(loader) == [by_transformers(template, random_chat(n)) for n in range(20)]
    with pytest.raises(shardmix.StateError, match="the chat template differs"):
        loader.load_state_dict(states[0])


def test_chats_beside_texts_on_ranks_and_workers_and_after_a_resume(tmp_path):
    shards = write_rows(tmp_path, "a", [40, 20], "parquet", chat_row)
    subsets = {
        "sft": {"shards": shards, "key": "id", "where": {"even": True}},
        "web": {"shards": write_rows(tmp_path, "b", [30], "jsonl", chat_row), "key": "id", "pack": {"field": "text"}},
    }
    settings = {"batch_size": 2, "stop": "once", "lanes": 2, "pack": PACK | CHAT}
    batches, states = zip(*steps(loaders(subsets, 1, **settings)))
    batches = [batch for [batch] in batches]
    found = documents_in(batches)
    assert {key: found[key] for key in found if key[0] == "a"} == {
        f"a_{number:05}": by_transformers(CHATML, random_chat(number)) for number in range(0, 60, 2)
    }
    assert marked(*found["b_00002"]) == "yes[[ no yes no </s>]]"
    assert global_epoch(loaders(subsets, 2, 1, states[1], **settings))[: len(batches) - 2] == batches[2:]
    mix = shardmix.Mixer(subsets, holdout=0.3, **settings)
    assert documents_in([*pickle.loads(pickle.dumps(mix)), *mix.holdout()]) == found


def test_a_substitute_for_a_chat_is_a_whole_one(tmp_path):
    def reject(sample):
        if len(sample["messages"]) == 5:
            raise shardmix.BadSample("no")
        return sample

    shards = write_rows(tmp_path, "a", [60], "jsonl", chat_row)
    with pytest.warns(shardmix.ShardmixWarning):
        batches = list(chat_mix(shards, subset={"key": "id"}, transform=reject, on_error="substitute", stop="total"))
    assert any(batch["__substituted__"].any() for batch in batches)
    for batch in batches:
        for keys, pieces in zip(batch["__key__"], batch["sequence_ids"]):
            lengths = [len(by_transformers(CHATML, random_chat(int(key[2:])))[0]) for key in keys]
            assert pieces[pieces >= 0].bincount().tolist() == lengths


@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
def test_padded_pieces_a_history_and_another_run_after_it(tmp_path):
    def row(key, number):
        return {"id": key, "messages": random_chat(number)[: 1 if number % 10 == 0 else None]}

    shards = write_rows(tmp_path, "a", [40], "parquet", row)
    subset = {"key": "id"}
    mix = chat_mix(shards, subset=subset, pack={"multiple": 8}, batch_size=2)
    loader = shardmix.Loader(mix, history=tmp_path / "history")
    first = documents_in(itertools.islice(loader, 2))
    loader.save_used(tmp_path / "used")
    assert all(len(loader.steps_of("sft", key)) == 1 for key in first)
    later = chat_mix(shards, subset=subset, pack={"length": 300}, after=tmp_path / "used")
    rest = documents_in(later)
    assert first and not first.keys() & rest.keys() and later.plan()["subsets"][0]["no_target"] == 4
    assert first | rest == {f"a_{n:05}": by_transformers(CHATML, random_chat(n)) for n in range(40) if n % 10}
