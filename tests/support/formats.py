"""Seeded datasets in every row format and every kind of storage that the installed host reads."""

import json
import random
import re
from pathlib import Path

import datasets
from PIL import Image

from tests.support.data import clip, flag, photo, sound, still_video, write
from tests.support.jobs import HOST

SWIFT = HOST == "swift"
STORAGES = "jsonl", "array", "folder", "parquet"
COLUMN_MAP = {"ask": "query", "reply": "response"}  # for ms-swift's --columns

WORDS = ["cat", "猫", "naïve", "🙂", "42", "3.5", "\n", "  ", '"so"', "\\", "<b>", "{x}", "2024-01-05", "null", "why?"]
WORDS += ["<video>", "<audio>"] * SWIFT
ROLES = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
ROLES |= {"system_tag": "system", "function_tag": "function", "observation_tag": "tool"}
SHAREGPT = {"user": "human", "assistant": "gpt", "system": "system"}


class Rows:
    """Each method makes one record of a format."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.images = [photo(folder / "a.jpg"), photo(folder / "b.png", (60, 120)), photo(folder / "c.png", mode="P")]
        self.images += [photo(folder / "d.png", (70, 70), "RGBA"), photo(folder / "large.png", (900, 700), "L")]
        for orientation in 3, 6:
            (exif := Image.Exif())[274] = orientation
            Image.open(self.images[0]).save(path := folder / f"turned{orientation}.jpg", exif=exif)
            self.images.append(str(path))
        self.video = clip(folder / "a.mp4")
        self.sounds = [sound(folder / "a.wav"), sound(folder / "b.wav", 2.5, 8000), sound(folder / "c.wav", 0.4, 44100)]
        self.talking = [still_video(folder / f"talk{seconds}.mp4", flag((96, 64)), seconds, True) for seconds in (2, 3)]

    def chance(self, share):
        return self.random.random() < share

    def text(self):
        count = 400 if self.chance(0.01) else self.random.randint(0, 6)
        return " ".join(["Say", *self.random.choices(WORDS, k=count)])

    def question(self):
        images = self.random.choices(self.images, k=self.random.choice([0, 1, 1, 2]))
        pieces = [self.text(), *["<image>"] * len(images)]
        self.random.shuffle(pieces)
        return "".join(pieces), images

    def optional(self, **columns):
        return {name: value for name, value in columns.items() if self.chance(0.5)}

    def alpaca(self):
        question, images = self.question()
        record = {"instruction": question, "input": self.text() * self.chance(0.5), "output": self.text()}
        return record | {"images": images} | self.optional(system=self.text(), history=[[self.text(), self.text()]])

    def mapped(self):
        question, images = self.question()
        return {"ask": question, "reply": self.text(), "images": images, "id": self.random.random()}

    def messages(self):
        messages, images = [{"role": "system", "content": self.text()}] * self.chance(0.3), []
        for _ in range(self.random.randint(1, 3)):
            question, more = self.question()
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": self.text()}]
            images += more
        return {"messages": messages, "images": images}

    def sharegpt(self):
        record = self.messages()
        turns = [{"from": SHAREGPT[each["role"]], "value": each["content"]} for each in record.pop("messages")]
        record |= {"conversations": turns, "videos": []} | self.optional(system=self.text())
        if self.chance(0.1):
            record = json.loads(json.dumps(record).replace("<video>", "")) | {"videos": [self.video]}
            record["conversations"][-2]["value"] += "<video>"
        return record

    def call(self):
        name = self.random.choice(["zoom", "count"])
        arguments = {"level": self.random.choice([1, 2.5])} if name == "zoom" else {"what": self.text()}
        properties = {key: {"type": "string", "description": self.text()} for key in arguments}
        schema = {"name": name, "description": "Helps.", "parameters": {"type": "object", "properties": properties}}
        return {"name": name, "arguments": arguments}, schema

    def tools(self):
        (call, schema), record, (result, images) = self.call(), self.messages(), self.question()
        if SWIFT:
            middle = [("tool_call", json.dumps(call)), ("tool_response", json.dumps({"view": result}))]
        else:
            middle = [("function", json.dumps(call)), ("tool", result)]
        record["messages"][-1:-1] = [{"role": role, "content": content} for role, content in middle]
        return record | {"images": record["images"] + images, "tools": json.dumps([schema])}

    def openai(self):
        record = self.messages()
        if self.chance(0.6):
            call, schema = self.call()
            call["arguments"] = json.dumps(call["arguments"]) if SWIFT else call["arguments"]
            asking = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
            record["messages"][-1:-1] = [asking, {"role": "tool", "content": self.text()}]
            record["tools"] = [{"type": "function", "function": schema}]
        return record

    def typed(self):
        """With the files in the parts, or in a column."""
        record, is_inline = self.messages(), self.chance(0.5)
        record["messages"] = [message for message in record["messages"] if message["role"] != "system"]
        images = iter(record.pop("images") if is_inline else ())
        for message in record["messages"]:
            first, *rest = message["content"].split("<image>")
            message["content"] = [{"type": "text", "text": first}]
            for text in rest:
                message["content"] += [{"type": "image", "image": next(images, None)}, {"type": "text", "text": text}]
        return {"images": []} | record

    def tool_media(self):
        """The result of OpenAI's call is typed parts, whose images are in a column."""
        (call, schema), record, (result, images) = self.call(), self.messages(), self.question()
        parts = [{"type": "text", "text": result.replace("<image>", "")}, *[{"type": "image"}] * len(images)]
        calls = [{"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}]
        asking = {"role": "assistant", "content": self.text() * self.chance(0.5), "tool_calls": calls}
        record["messages"][-1:-1] = [asking, {"role": "tool", "content": parts}]
        for message in (
            record["messages"] if not hasattr(datasets, "Json") else ()
        ):  # such a table needs one type for all content
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        return record | {"images": record["images"] + images, "tools": json.dumps([schema])}

    def with_media(self, placeholder, **columns):
        record = json.loads(re.sub("<video>|<audio>", "", json.dumps(self.messages())))
        record["messages"][-2]["content"] += placeholder
        return record | columns

    def audio(self):
        sounds = self.random.choices(self.sounds, k=self.random.randint(1, 2))
        return self.with_media("<audio>" * len(sounds), audios=sounds)

    def video_with_audio(self):
        """ms-swift takes the audio from the video, and LLaMA-Factory from a column."""
        videos = [self.random.choice(self.talking)]
        return (
            self.with_media("<video>", videos=videos)
            if SWIFT
            else self.with_media("<video><audio>", videos=videos, audios=videos)
        )

    def pairs_with_media(self):
        """Each answer shows an image, which only ms-swift can give each side of its own."""
        record = self.message_pairs()
        better, worse = self.random.choices(self.images, k=2)
        if SWIFT:
            record["messages"][-1]["content"] += "<image>"
            record["rejected_response"] += "<image>"
            record["rejected_images"] = [*record["images"], worse]
        else:
            record["chosen"]["content"] += "<image>"
            record["rejected"]["content"] += "<image>"
        return record | {"images": [*record["images"], better]}

    def message_pairs(self):
        record, worse = self.messages(), self.text() + " No."
        if SWIFT:
            return record | {"rejected_response": worse}
        return record | {"chosen": record["messages"].pop(), "rejected": {"role": "assistant", "content": worse}}

    def other_pairs(self):
        if SWIFT:
            record, other = self.messages(), self.messages()
            return record | {"rejected_messages": other["messages"], "rejected_images": other["images"]}
        record = self.alpaca()
        return record | {"chosen": record.pop("output"), "rejected": self.text()}


def entry(formatting, *columns, **renamed):
    return {"formatting": formatting, "columns": {name: name for name in ("images", *columns)} | renamed}


ALPACA = {"prompt": "instruction", "query": "input"}
SFT = {
    "alpaca": entry("alpaca", "system", "history", response="output", **ALPACA),
    "mapped": entry("alpaca", prompt="ask", response="reply"),
    "sharegpt": entry("sharegpt", "system", "videos", messages="conversations"),
    "messages": entry("sharegpt", "messages") | {"tags": ROLES},
    "tools": entry("sharegpt", "messages", "tools") | {"tags": ROLES},
    "openai": entry("openai", "messages", "tools") | {"tags": ROLES},
    "typed": entry("sharegpt", "messages") | {"tags": ROLES},
    "tool_media": entry("openai", "messages", "tools") | {"tags": ROLES},
}
AUDIO = {
    "audio": entry("sharegpt", "messages", "audios") | {"tags": ROLES},
    "video_with_audio": entry("sharegpt", "messages", "videos", "audios") | {"tags": ROLES},
}
PAIRS = {
    "pairs_with_media": entry("sharegpt", "messages", "chosen", "rejected") | {"tags": ROLES, "ranking": True},
    "message_pairs": entry("sharegpt", "messages", "chosen", "rejected") | {"tags": ROLES, "ranking": True},
    "other_pairs": entry("alpaca", "system", "history", "chosen", "rejected", **ALPACA) | {"ranking": True},
}


def store(path, rows, storage):
    if storage == "folder":
        # Stock takes a folder's columns from its first file, so each file has all the rows' shapes.
        write(path / "_part1.jsonl", rows)
        return write(path / "part2.jsonl", rows[::-1]).parent
    if storage != "parquet":
        return write(path.with_suffix(".json" if storage == "array" else ".jsonl"), rows)
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    features = datasets.Features(
        {name: datasets.List(datasets.Json()) for name in {"messages"} & names.keys() if hasattr(datasets, "Json")}
    )
    features |= datasets.Dataset.from_dict({name: columns[name] for name in names if name not in features}).features
    for name in names.keys() & {"images", "rejected_images"}:
        columns[name] = [[{"bytes": Path(x).read_bytes(), "path": None} for x in images] for images in columns[name]]
        features[name] = datasets.Sequence(datasets.Image())
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path := path.with_suffix(".parquet"))
    return path


def write_datasets(folder, formats, rows_each, seed):
    """Returns the fields of a job that trains on them all."""
    folder.mkdir()
    rows, info = Rows(folder, seed), {}
    for name, described in formats.items():
        for storage in STORAGES:
            made = [getattr(rows, name)() for _ in range(rows_each // 2 if storage == "folder" else rows_each)]
            present = {column for row in made for column in row}  # stock rejects a column that the file lacks
            columns = {key: column for key, column in described["columns"].items() if column in present}
            path = store(folder / f"{name}_{storage}", made, storage)
            info[path.stem] = described | {"file_name": str(path), "columns": columns}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    settings = {"dataset": [each["file_name"] for each in info.values()], "columns": json.dumps(COLUMN_MAP)}
    fields = {
        "stage": "dpo" if formats is PAIRS else "sft",
        "length": 800,
        "settings": settings if SWIFT else {"dataset_dir": folder, "dataset": ",".join(info)},
    }
    if formats is AUDIO:
        fields |= {"family": "qwen2_5_omni", "env": {"USE_AUDIO_IN_VIDEO": "true"}}
        fields["settings"] |= {} if SWIFT else {"use_audio_in_video": True}
    return fields
