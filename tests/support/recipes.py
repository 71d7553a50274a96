"""The configs of docs/recipes.md, as the fields of a job."""

import itertools
import re
import shlex

import yaml

from tests.support.installs import ROOT
from tests.support.jobs import HOST


def recipe(title):
    section = (ROOT / "docs" / "recipes.md").read_text().partition(f"## {title}\n")[2]
    config, command = re.search(r"```yaml(.*?)```.*?```bash(.*?)```", section, re.S).groups()
    if HOST == "llamafactory":
        return {"settings": yaml.safe_load(config)}
    words = shlex.split(command.replace("\\\n", "").replace("...", ""))
    variables = itertools.takewhile(lambda word: word != "swift", words)
    flags = " ".join(words[words.index("sft") + 1 :]).split("--")[1:]
    return {
        "env": dict(variable.split("=", 1) for variable in variables),
        "settings": {name: values for name, *values in map(str.split, flags)},
    }
