"""Loads MNIST and CIFAR-10 from a directory, or downloads them and verifies their checksums."""

import tarfile
from pathlib import Path

import numpy as np

MNIST = (
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
    "sha256:731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
)
CIFAR10 = (
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "md5:c32a1d4ab5d03f1284b67883e8d87530",
)
ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")


def load_mnist(directory: Path | None):
    """Return `x_train, y_train, x_test, y_test`. Images are [N, 28, 28], with values in [0, 1]."""
    with np.load(directory / "mnist.npz" if directory else download_file(*MNIST)) as archive:
        return scale_images(*(archive[name] for name in ARRAY_NAMES))


def load_cifar10(directory: Path | None):
    """As `load_mnist`, with images of [N, 32, 32, 3]."""
    if directory:
        with np.load(directory / "cifar10.npz") as archive:
            return scale_images(*(archive[name] for name in ARRAY_NAMES))
    with tarfile.open(download_file(*CIFAR10)) as archive:
        train = read_cifar(archive, [f"data_batch_{i}" for i in range(1, 6)])
        return scale_images(*train, *read_cifar(archive, ["test_batch"]))


def download_file(url: str, checksum: str) -> Path:
    import pooch

    return Path(pooch.retrieve(url, checksum, path=pooch.os_cache("trsolver")))


def read_cifar(archive: tarfile.TarFile, names: list[str]):
    """Each record is a label byte and then three colour planes."""
    files = (archive.extractfile(f"cifar-10-batches-bin/{name}.bin") for name in names)
    records = np.frombuffer(b"".join(file.read() for file in files), np.uint8).reshape(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def scale_images(x_train, y_train, x_test, y_test):
    return (
        x_train / np.float32(255),
        y_train.astype(np.int64),
        x_test / np.float32(255),
        y_test.astype(np.int64),
    )
