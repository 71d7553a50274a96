"""Transforms that the hosts import by the name of this file."""


def nothing(sample, rng):
    return sample


def copies(sample, rng):
    return sample | {"images": [image.crop((0, 0, *image.size)) for image in sample["images"]]}


def rotate(sample, rng):
    """An angle near zero would move no pixel of a small image."""
    sample["images"] = [image.rotate(rng.uniform(5, 355)) for image in sample["images"]]
    return sample


def enlarge(sample, rng):
    side = int(rng.choice([56, 224, 448]))
    sample["images"] = [image.resize((side, side)) for image in sample["images"]]
    sample["messages"][0]["content"] += " Really?" * int(rng.integers(40))
    return sample
