"""Multi-file datasets in an archive or a directory: CIFAR, IDX, images or text files."""

from pathlib import Path, PurePosixPath

from jaxlin.data.dataset import Layout
from jaxlin.data.readers import cifar, idx, members
from jaxlin.data.readers.source import Reader, Source, wrap_dataset
from jaxlin.errors import InputError
from jaxlin.host import get_host_memory_budget
from jaxlin.options import ReadOptions

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def matches_source(path: Path, options: ReadOptions, layout: Layout | None) -> bool:
    """Matches archives. One CIFAR batch, or an IDX file with its label file, is also read as an archive."""
    return _is_archive(path) or cifar.is_batch(path.name) or bool(idx.get_label_paths(PurePosixPath(path.name)))


def open_batches(files: members.Members, options: ReadOptions) -> Source | None:
    """Opens the CIFAR or IDX dataset in `files`, or returns None if there is none."""
    data = cifar.read_dataset(files) or idx.read_dataset(files, get_host_memory_budget(options.memory_gb))
    return wrap_dataset(data) if data else None


def _find_text_files(files: members.Members) -> list[PurePosixPath]:
    return [name for name in files if name.suffix.lower() == ".txt"]


def open_images(files: members.Members, is_archive: bool, table_count: int = 0) -> Source | None:
    """Returns None unless the images outnumber the tables. Each image may have a .txt caption or annotation."""
    from jaxlin.data.readers import images  # Pillow is imported lazily.

    names = images.find_images(files)
    if len(names) <= max(table_count, len(_find_text_files(files)) / 2):
        return None
    return images.open_images(files, names, is_archive)


def open_documents(files: members.Members, is_archive: bool) -> Source | None:
    from jaxlin.data.readers import documents  # Arrow is imported lazily.

    names = _find_text_files(files)
    return documents.open_documents(files, names, is_archive) if names else None


def open_source(path: Path, options: ReadOptions, layout: Layout | None) -> Source:
    if _is_archive(path):
        files = members.read_archive(path, get_host_memory_budget(options.memory_gb))
    else:
        names = [PurePosixPath(path.name), *idx.get_label_paths(PurePosixPath(path.name))]
        files = {name: (path.parent / name).read_bytes for name in names if (path.parent / name).exists()}
    if (
        source := open_batches(files, options)
        or open_images(files, is_archive=True)
        or open_documents(files, is_archive=True)
    ):
        return source
    raise InputError(
        f"{path} holds no CIFAR batches, IDX files, images or .txt files; extract it, and give the data's path"
    )


READER = Reader(matches_source, open_source)
