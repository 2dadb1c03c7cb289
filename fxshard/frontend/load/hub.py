"""Where a named model's files are: in a folder, or on the hub."""

from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from fxshard.core.errors import FxshardError, first_line


@dataclass(frozen=True)
class Location:
    """The place of a model's files."""

    name: str  # as the user gave it
    config: Path
    revision: str | None = None  # the hub commit that every file comes from; None for a folder

    @property
    def origin(self) -> str:
        """The hub name or the folder, as transformers takes it."""
        return self.name if self.revision else str(self.config.parent)


def locate(model: str | Path) -> Location:
    """Find a model by its hub name, folder or config file. Of a hub model this downloads the config."""
    name = str(model)
    if not name.strip():
        raise FxshardError("The model's name is empty. Give a hub name, a folder or a config.json.")
    try:
        path = Path(name).expanduser()
        is_file, is_folder = path.is_file(), path.is_dir()
    except (OSError, RuntimeError) as error:
        raise FxshardError(f"Can't open {name}: {error}. Check the path.") from error
    if is_file:
        if path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".gguf"):
            raise FxshardError(f"{name} holds weights. Give the folder that has the model's config.json.")
        return Location(name, path)
    if is_folder:
        return Location(name, _config_in(path))
    if isinstance(model, Path) or not _is_hub_name(name):
        raise FxshardError(
            f"There is no file or folder {name}. Give a folder with a config.json, "
            "or a hub name such as google-t5/t5-small."
        )
    config = _hub_config(name)
    return Location(name, config, revision=config.parent.name)


def local_file(location: Location, filename: str) -> Path | None:
    """Return one of the model's files, if it is on this machine already."""
    path = location.config.parent / filename
    return path if location.config.name == "config.json" and path.is_file() else None


def fetch(location: Location, filename: str) -> Path | None:
    """Return a file, downloaded if need be, or None if the model has none or the hub is out of reach."""
    path = local_file(location, filename)
    if path or not location.revision:
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(location.name, filename, revision=location.revision))
    except hub_errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        raise FxshardError(
            f"Can't download {filename} of {location.name}: {first_line(error)} "
            "Check the connection, your access to the model and the free disk space."
        ) from error


def _config_in(folder: Path) -> Path:
    if (folder / "config.json").is_file():
        return folder / "config.json"
    if (folder / "adapter_config.json").is_file():
        raise FxshardError(f"{folder} holds only an adapter. Open it with peft and pass the module.")
    raise FxshardError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")


def _is_hub_name(name: str) -> bool:
    """Return whether a name is a valid one for the hub, and does not look like a mistyped path."""
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    owner, slash, _ = name.partition("/")
    return not name.endswith(".json") and not (slash and Path(owner).is_dir())


def _hub_config(name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except hub_errors.GatedRepoError as error:
        raise FxshardError(
            f"{name} is gated. Accept its terms on its hub page and run `hf auth login`, "
            "or plan from a copy of its config.json."
        ) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise FxshardError(
            f"{name} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except hub_errors.RemoteEntryNotFoundError as error:
        raise FxshardError(f"{name} has no config.json. Name a transformers model.") from error
    except Exception as error:  # the hub client lets its HTTP library's errors through
        raise FxshardError(
            f"{name} is not a folder, and the hub is unreachable or refused it: "
            f"{first_line(error.__cause__ or error)} Check the name, the connection and HF_HUB_OFFLINE, "
            "or give a local folder."
        ) from error
