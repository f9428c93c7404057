from vramplan.core.settings import Key


def keys(kind):
    return {
        "actor_micro_batch": Key("micro", default=1, written="always"),
        "train_batch_size": Key("batch", default=16, written="always"),
        "max_length": Key("length", default=1024, written="always"),
    }


def defaults(kind):
    return {"train_batch_size": 16}
