"""This module holds the source of a user's estimator file, which tests write to disk and load.

`eq1` uses only the contact frequencies, and `recounted` counts the contacts in the sequences.
"""

USER_ESTIMATOR_SOURCE = """
import numpy as np

def eq1(data):
    return -np.log(data.frequencies)

def recounted(data):
    n = np.zeros((20, 20))
    for batch in data.batches():
        np.add.at(n, tuple(batch.sequences.T[batch.contacts.T]), batch.weights)
    return -np.log(n + n.T)
"""
