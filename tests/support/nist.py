"""The linear regression datasets of NIST StRD, with their certified results."""

import re
from typing import NamedTuple

import numpy as np

from support.environment import get_shared_path

DATASET_NAMES = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{number}" for number in range(1, 6)),
]


class CertifiedDataset(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    intercept: bool
    coefficients: np.ndarray
    """The intercept comes first, if there is one."""
    stderr: np.ndarray


def load_dataset(name):
    """Return the data and the certified values of the dataset `name`."""
    text = get_shared_path(f"data/nist_strd/{name}.dat").read_text()
    terms = re.findall(r"^\s+B(\d+)\s+(\S+)\s+(\S+)\s*$", text, re.MULTILINE)
    powers, coefficients, stderr = np.array(terms, float).T
    data = np.loadtxt(text.splitlines()[60:])
    x = data[:, 1:] if data.shape[1] > 2 else data[:, 1:] ** powers[powers > 0]
    return CertifiedDataset(x, data[:, 0], bool(powers[0] == 0), coefficients, stderr)


def count_correct_digits(actual, expected):
    """Return NIST's log relative error of `actual` against `expected`, for the least accurate term."""
    return -np.log10(max(np.abs(np.divide(actual, expected) - 1).max(), 1e-16))
