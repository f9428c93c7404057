from vramplan.launch import keys
from vramplan.launch.edits import hydra_edit
from vramplan.launch.launches import Entry
from vramplan.launch.reading import Reading

edit = hydra_edit


def recognise(word, following):
    return Entry("sft", "toy sft", words=2) if (word, following) == ("toy", "sft") else None


def read_config(path, raw, env):
    return None


def read_launch(launch, env):
    values = dict(argument.text.split("=") for argument in launch.arguments)
    found = keys.read("sft", "toy", values.get, {})
    return Reading(framework="toy", kind="sft", model=values["model"], **vars(found))
