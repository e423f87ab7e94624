"""The benchmarks' text and tabular data sets. Images come from `examples.data`."""

from pathlib import Path

import numpy as np

CONTEXT_LENGTH = 32
PRETRAINED_MODEL = "distilbert/distilgpt2"


def load_shakespeare(directory: Path):
    """Windows of characters and their successors. The last tenth of the text is held out."""
    text = np.frombuffer((directory / "tinyshakespeare.txt").read_bytes(), np.uint8)
    return split_windows(np.unique(text, return_inverse=True)[1], CONTEXT_LENGTH)


def load_shakespeare_tokens(directory: Path):
    """As `load_shakespeare`, in the pretrained model's tokens and with fewer held-out windows."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED_MODEL)
    token_ids = tokenizer.encode((directory / "tinyshakespeare.txt").read_text(), verbose=False)
    return split_windows(np.array(token_ids), 16 * CONTEXT_LENGTH)


def split_windows(token_ids: np.ndarray, test_stride: int):
    parts = zip(np.split(token_ids, [len(token_ids) * 9 // 10]), (4, test_stride), strict=True)
    train, test = (
        np.lib.stride_tricks.sliding_window_view(part, CONTEXT_LENGTH + 1)[::stride]
        for part, stride in parts
    )
    return tuple(
        part[:, columns].copy() for part in (train, test) for columns in (np.s_[:-1], np.s_[1:])
    )


def load_housing(directory: Path):
    """Eight numeric columns and the price, standardized. A random fifth is held out."""
    table = np.genfromtxt(
        directory / "california_housing.csv", delimiter=",", skip_header=1, usecols=range(9)
    )
    table = np.random.default_rng(0).permutation(table[~np.isnan(table).any(1)])
    train, test = np.split(table, [len(table) * 4 // 5])
    train, test = (((part - train.mean(0)) / train.std(0)).astype("f") for part in (train, test))
    return tuple(
        part[:, columns].copy() for part in (train, test) for columns in (np.s_[:8], np.s_[8:])
    )
