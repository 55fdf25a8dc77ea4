"""Which files make up a model, and which may be its projector, going by their names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from samebits.errors import CheckpointError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_ENDING = re.compile(r"(-(?P<number>\d{5})-of-(?P<count>\d{5}))?\.gguf$", re.I)
_NO_MODEL = re.compile(r"mmproj|^imatrix|^\.", re.I)  # vision towers, statistics, macOS's notes
# Statistics and drafters, by a file's own name or its folder's.
_COMPANION = re.compile(r"(imatrix|(mtp|dflash|dspark|eagle3)-|(^|/)MTP/)[^/]*$")
_PRECISION = re.compile(
    r"(?<![a-z\d])(b?fp?(16|32)|[it]?q\d(_[a-z\d]{1,3}){0,3}|mxfp4(_moe)?)(?![a-z\d])"
)
_BEST_PRECISIONS = ("bf16", "f16", "fp16", "f32", "fp32")  # most models are trained in the first
_FILLERS = ("mmproj", "model", "ggml", "ud", "i1")  # the last two are ways of quantising


def is_gguf(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def parts_of(filename: str) -> list[str]:
    """All the files of the split set that this one belongs to, or else itself."""
    match = _ENDING.search(filename)
    if not match or not int(match["count"] or 0):
        return [filename]
    before, after = filename[: match.start("number")], filename[match.end("number") :]
    return [f"{before}{number + 1:05}{after}" for number in range(int(match["count"]))]


def models_among(filenames: Iterable[str]) -> list[str]:
    """Each model's first file. Some models are named like companions, but then all files are."""
    files = {parts_of(filename)[0] for filename in filenames if is_gguf(filename)}
    own = sorted(file for file in files if not _NO_MODEL.search(PurePosixPath(file).name))
    return [file for file in own if not _COMPANION.search(file)] or own


def choose_on_hub(repository: str, models: list[str], tag: str | None) -> str:
    """A repository holds one model in several sizes, so without a tag it is chosen as llama.cpp
    does. A folder may hold any models, and has no such default."""
    if tag or not models:
        return choose(repository, models, tag)
    return next((model for each in DEFAULT_TAGS for model in _tagged(models, each)), models[0])


def _tagged(models: list[str], tag: str) -> list[str]:
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.I)
    return [model for model in models if word.search(model)]


def choose(place: str, models: list[str], tag: str | None) -> str:
    """`tag` is a file's name, or a whole part of it: Q4_K is not in Q4_K_M, nor F16 in BF16."""
    if tag is None:
        found = models
    elif is_gguf(tag):
        wanted = parts_of(tag.lower())[0]
        found = [model for model in models if model.lower() == wanted]
        found = found or [model for model in models if model.lower().endswith(f"/{wanted}")]
    else:
        found = _tagged(models, tag)
    if len(found) == 1:
        return found[0]
    problem = "several GGUF models" if found else "no GGUF model"
    problem += f" named {tag}" if tag else ""
    choices = ", ".join(found or models)
    advice = f". Write {place}:TAG, with the name or a part of one of these: {choices}"
    raise CheckpointError(f"{place} has {problem}{advice * bool(models)}", code="model_not_found")


def tag_of(model: str, models: list[str]) -> str:
    """What chooses it among them: its precision, or else its whole name."""
    tags = [found[0].upper() for found in _PRECISION.finditer(model.lower())]
    return next((tag for tag in reversed(tags) if _tagged(models, tag) == [model]), model)


def is_projector(filename: str) -> bool:
    name = PurePosixPath(filename).name
    return is_gguf(name) and "mmproj" in name.lower() and not name.startswith(".")


def projectors_among(filenames: Iterable[str], model: str) -> list[str]:
    """Those in the model's folder or above it, with the best precision first."""

    def rank(filename: str) -> tuple[int, str]:
        found = _PRECISION.search(PurePosixPath(filename).name.lower())
        order = [*_BEST_PRECISIONS, precision := found[0] if found else ""]
        return order.index(precision), filename

    folders, found = PurePosixPath(model).parents, set(filter(is_projector, filenames))
    return sorted((name for name in found if PurePosixPath(name).parent in folders), key=rank)


def without_precision(filename: str) -> str:
    return _PRECISION.sub("", _ENDING.sub("", filename).lower())


def without_remark(title: str) -> str:
    """A `general.name` without brackets that tell how the file was quantised."""
    name, _, remark = title.partition(" (")
    return name if _PRECISION.search(remark.lower()) else title


def words_of(filename: str) -> list[str]:
    """Those that tell which model it is of."""
    words = re.findall(r"[^\W_]+", without_precision(PurePosixPath(filename).name))
    return [word for word in words if word not in _FILLERS]


def usual_projector_names(repository: str) -> list[str]:
    """For a hub that lists no files."""
    starts = (f"mmproj-{_stem(repository)}", "mmproj", "mmproj-model")
    return [f"{start}-{tag}.gguf" for tag in ("BF16", "bf16", "F16", "f16") for start in starts]


def _stem(repository: str) -> str:
    return re.sub(r"[._-]gguf$", "", repository.partition("/")[2], flags=re.I)


def usual_names(repository: str, tag: str) -> list[str]:
    """What publishers call the file, for a hub that lists none."""
    stem = _stem(repository)
    spellings = [(stem, tag.upper()), (stem.lower(), tag.lower())]
    spellings += [(stem.lower(), tag.upper()), (stem, tag.lower())]
    return list(dict.fromkeys(f"{a}{joint}{b}.gguf" for a, b in spellings for joint in "-."))
